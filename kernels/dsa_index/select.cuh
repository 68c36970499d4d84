// The top-k of rows of fp32 scores, by a team of whole warps. Indices ascend, and of equal scores the first wins.
//
// A sample of the row gives a threshold that a few more than k scores reach. One pass over the row gathers those
// candidates in shared memory, where a radix select finds the exact k-th. If the sample misled, the radix select reads
// the row itself, so the result never depends on the sample.
#pragma once
#include "hopper.cuh"

constexpr int CANDIDATES = 4096, BINS = 256, RUN = 8;  // a thread takes RUN neighbouring scores at a time

struct Selection {
  const float* scores;  // [b, sq, sk]. Its memory starts and ends at multiples of RUN scores.
  int* indices;
  const int *start, *end;  // or null
  i64 index_strides[2], start_strides[2], end_strides[2];
  int b, sq, sk, topk;
};

struct alignas(16) SelectionMemory {
  u32 keys[CANDIDATES];
  int indices[CANDIDATES];
  u32 histogram[BINS], warp_sums[2][32], digit, rank;
};

// A key is a score as an integer of the same order. Adding zero makes −0 into +0, and any NaN into the largest key.
DEVICE u32 key_of(u32 bits) {
  bits = __float_as_uint(__uint_as_float(bits) + 0.0f);
  return bits ^ ((int)bits >> 31 | 0x80000000);
}

// The two sources of keys. Each has them at the places first ≤ place < last, where first is below RUN.
struct Row {
  const u32* bits;
  int first, last, first_index;
  DEVICE uint4 load(int place) const { return __ldg((const uint4*)(bits + place)); }
  DEVICE u32 key(u32 loaded) const { return key_of(loaded); }
  DEVICE int index(int place) const { return first_index + place - first; }
};

struct Candidates {
  const SelectionMemory& memory;
  int last;
  static constexpr int first = 0;
  DEVICE uint4 load(int place) const { return *(const uint4*)(memory.keys + place); }
  DEVICE u32 key(u32 loaded) const { return loaded; }
  DEVICE int index(int place) const { return memory.indices[place]; }
};

// Every key above `key`, and the first `ties` that equal it.
struct Threshold {
  u32 key;
  int ties;
};

DEVICE u32 warp_inclusive_sum(u32 x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    asm volatile("{ .reg .pred inside; .reg .u32 other; shfl.sync.up.b32 other|inside, %0, %1, 0, -1; @inside add.u32 %0, %0, other; }"
                 : "+r"(x) : "r"(distance));
  return x;
}

// The team is the block's last THREADS threads, and the block's size is a multiple of that.
template <int THREADS, int BARRIER>
struct Team {
  SelectionMemory& memory;

  DEVICE static int thread() { return threadIdx.x % THREADS; }
  DEVICE static void sync() { asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory"); }

  template <class Source>
  DEVICE static void load_run(const Source& source, int place, uint4 (&run)[2]) {
    if (place < source.last) run[0] = source.load(place), run[1] = source.load(place + 4);
  }

  // Gives a run's keys, and a mask of those that exist.
  template <class Source>
  DEVICE static u32 unpack(const Source& source, int place, const uint4 (&run)[2], u32 (&keys)[RUN]) {
    const u32 loaded[RUN] = {run[0].x, run[0].y, run[0].z, run[0].w, run[1].x, run[1].y, run[1].z, run[1].w};
#pragma unroll
    for (int i = 0; i < RUN; ++i) keys[i] = source.key(loaded[i]);
    return ((1u << min(max(source.last - place, 0), RUN)) - 1) & ~0u << max(source.first - place, 0);
  }

  // One warp finds the bin of the rank-th largest key and its rank there, and clears the histogram.
  DEVICE void find_bin(u32 rank) const {
    u32* const bins = memory.histogram + BINS - 8 * (thread() + 1);
    const uint4 low = ((uint4*)bins)[0], high = ((uint4*)bins)[1];
    ((uint4*)bins)[0] = ((uint4*)bins)[1] = make_uint4(0, 0, 0, 0);
    const u32 counts[8] = {high.w, high.z, high.y, high.x, low.w, low.z, low.y, low.x};
    const u32 own = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w;
    rank -= warp_inclusive_sum(own) - own + 1;  // counts from 0, and wraps round once the bin is passed
#pragma unroll
    for (int i = 0; i < 8; rank -= counts[i++])
      if (rank < counts[i]) memory.digit = BINS - 1 - 8 * thread() - i, memory.rank = rank + 1;
  }

  // The threshold that exactly `rank` keys pass, found a byte at a time.
  template <class Source>
  DEVICE Threshold radix_select(const Source& source, int rank) const {
    u32 prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
#pragma unroll 1
      for (int place = RUN * thread(); place < source.last; place += RUN * THREADS) {
        uint4 run[2];
        u32 keys[RUN];
        load_run(source, place, run);
        const u32 exists = unpack(source, place, run, keys);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          const u32 digit = (keys[i] ^ prefix) >> shift;
          if (digit < BINS && exists >> i & 1) atomicAdd(memory.histogram + digit, 1);
        }
      }
      sync();
      if (thread() < 32) find_bin(rank);
      sync();
      prefix |= memory.digit << shift, rank = memory.rank;
    }
    return {prefix, rank};
  }

  // Calls emit(slot, key, place) for the keys that pass, in order. Gives their number, or −1 if it exceeds `room`.
  template <class Source, class Emit>
  DEVICE int compact(const Source& source, Threshold threshold, int room, Emit emit) const {
    const int lane = thread() % 32, warp = thread() / 32;
    int count = 0;
    uint4 run[2] = {};
    load_run(source, RUN * thread(), run);
#pragma unroll 1
    for (int step = 0; step * RUN * THREADS < source.last; ++step) {
      const int place = RUN * (step * THREADS + thread());
      u32 keys[RUN], above = 0, equal = 0;
      const u32 exists = unpack(source, place, run, keys);
      load_run(source, place + RUN * THREADS, run);
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (keys[i] > threshold.key) above |= 1 << i;
        if (keys[i] == threshold.key) equal |= 1 << i;
      }
      above &= exists, equal &= exists;

      const u32 own = __popc(above) | __popc(equal) << 16, inclusive = warp_inclusive_sum(own);  // two sums in one
      if (lane == 31) memory.warp_sums[step % 2][warp] = inclusive;
      sync();
      const u32 of_warp = lane < THREADS / 32 ? memory.warp_sums[step % 2][lane] : 0;
      const u32 total = __reduce_add_sync(~0u, of_warp);
      const u32 before = __reduce_add_sync(~0u, lane < warp ? of_warp : 0) + inclusive - own;

      const int ties_before = min((int)(before >> 16), threshold.ties), ties = min((int)(total >> 16), threshold.ties);
      int slot = count + (before & 0xFFFF) + ties_before;
      if (ties == 0) equal = 0;
      while (__popc(equal) > threshold.ties - ties_before) equal ^= 0x80000000u >> __clz(equal);
      count += (total & 0xFFFF) + ties, threshold.ties -= ties;
      if (count > room) break;
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if ((above | equal) >> i & 1) emit(slot++, keys[i], place + i);
    }
    sync();
    return count > room ? -1 : count;
  }

  // Gathers a set of candidates that holds the row's top k, and gives their number. Less than k means that it failed.
  DEVICE int gather_candidates(const Row& row, int topk) const {
    const int length = row.last - row.first, stride = max(32, (length + CANDIDATES - 1) / CANDIDATES);
    const int samples = length / stride;
    const float expected = __fdividef(topk + stride, stride);
    const int rank = expected + 3.5f * expected * rsqrtf(expected) + 1;  // 3.5 standard deviations to spare
    Threshold threshold{0, CANDIDATES};
    if (length > CANDIDATES) {
      if (topk > CANDIDATES || rank > samples) return 0;
#pragma unroll 4
      for (int i = thread(); i < samples; i += THREADS) {
        // The offset is scrambled, so that no period in the scores biases the sample. The load brings its line to L2.
        const u32* const place = row.bits + row.first + i * stride + __umulhi(i * 0x9E3779B9u, stride);
        u32 bits;
        asm("ld.global.nc.L2::128B.b32 %0, [%1];" : "=r"(bits) : "l"(place));
        memory.keys[i] = key_of(bits);
      }
      sync();
      threshold = {radix_select(Candidates{memory, samples}, rank).key, topk};
    }
    return compact(row, threshold, CANDIDATES, [&](int slot, u32 key, int place) {
      memory.keys[slot] = key, memory.indices[slot] = row.index(place);
    });
  }

  template <class Source>
  DEVICE void write_topk(const Source& source, int topk, int* out) const {
    compact(source, radix_select(source, topk), topk, [&](int slot, u32, int place) { out[slot] = source.index(place); });
  }

  // The blocks share the rows among them.
  DEVICE void select_rows(const Selection& p) const {
    for (int bin = thread(); bin < BINS; bin += THREADS) memory.histogram[bin] = 0;
    sync();
#pragma unroll 1
    for (int number = blockIdx.x; number < p.b * p.sq; number += gridDim.x) {
      const int batch = number / p.sq, s = number % p.sq;
      const int start = p.start ? max(p.start[batch * p.start_strides[0] + s * p.start_strides[1]], 0) : 0;
      const int end = p.end ? min(p.end[batch * p.end_strides[0] + s * p.end_strides[1]], p.sk) : p.sk;
      const int length = start < end ? end - start : 0;
      int* const out = p.indices + batch * p.index_strides[0] + s * p.index_strides[1];
      if (length <= p.topk) {
#pragma unroll 1
        for (int slot = thread(); slot < p.topk; slot += THREADS) out[slot] = slot < length ? start + slot : -1;
        continue;
      }
      const i64 offset = (i64)number * p.sk + start;
      const int first = offset & (RUN - 1);
      const Row row{(const u32*)p.scores + (offset - first), first, first + length, start};
      const int count = gather_candidates(row, p.topk);
      if (count >= p.topk)
        write_topk(Candidates{memory, count}, p.topk, out);
      else
        write_topk(row, p.topk, out);
    }
  }
};
