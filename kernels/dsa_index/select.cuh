// The top-k of rows of fp32 scores, by a team of whole warps. Indices ascend, and of equal scores the first wins.
//
// A sample of the row gives a cutoff that a few more than k scores reach. One pass over the row marks those candidates.
// They are gathered in shared memory, where a radix select finds the exact k-th. If they are too few or too many, the
// radix select reads the row itself, so the result never depends on the sample.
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
  u32 histogram[BINS], warp_sums[2][32], digit, rank, surplus;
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

DEVICE u32 highest_bit(u32 x) { return 0x80000000u >> __clz(x); }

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
  // A thread's loads at a time. A small team needs many to hide their latency, and has few registers.
  static constexpr int SAMPLES_IN_FLIGHT = THREADS < 256 ? 6 : 1024 / THREADS;
  static constexpr int GATHERS_IN_FLIGHT = THREADS < 512 ? 8 : 3584 / THREADS, RUNS_IN_FLIGHT = THREADS < 256 ? 3 : 4;
  SelectionMemory& memory;

  DEVICE static int thread() { return threadIdx.x % THREADS; }
  DEVICE static void sync() { asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(THREADS) : "memory"); }

  // Gives a run's keys, and a mask of those that exist.
  template <class Source>
  DEVICE static u32 load_keys(const Source& source, int place, u32 (&keys)[RUN]) {
    const int safe = min(place, (source.last - 1) & -RUN);
    const uint4 low = source.load(safe), high = source.load(safe + 4);
    const u32 loaded[RUN] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < RUN; ++i) keys[i] = source.key(loaded[i]);
    return ((1u << min(max(source.last - place, 0), RUN)) - 1) & ~0u << max(source.first - place, 0);
  }

  // One warp finds the bin of the rank-th largest key, its rank there and how many follow it, and clears the histogram.
  DEVICE void find_bin(u32 rank) const {
    u32* const bins = memory.histogram + BINS - 8 * (thread() + 1);
    const uint4 low = ((uint4*)bins)[0], high = ((uint4*)bins)[1];
    ((uint4*)bins)[0] = ((uint4*)bins)[1] = make_uint4(0, 0, 0, 0);
    const u32 counts[8] = {high.w, high.z, high.y, high.x, low.w, low.z, low.y, low.x};
    const u32 own = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w;
    rank -= warp_inclusive_sum(own) - own + 1;  // counts from 0, and wraps round once the bin is passed
#pragma unroll
    for (int i = 0; i < 8; rank -= counts[i++])
      if (rank < counts[i]) memory.digit = BINS - 1 - 8 * thread() - i, memory.rank = rank + 1, memory.surplus = counts[i] - rank - 1;
  }

  // The threshold that `rank` keys pass, found a byte at a time. It may let up to `slack` more through.
  template <class Source>
  DEVICE Threshold radix_select(const Source& source, int rank, u32 slack) const {
    u32 prefix = 0;
#pragma unroll 1
    for (int shift = 24; shift >= 0; shift -= 8) {
#pragma unroll 1
      for (int place = RUN * thread(); place < source.last; place += RUN * THREADS) {
        u32 keys[RUN];
        const u32 exists = load_keys(source, place, keys);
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
      if (memory.surplus <= slack) break;
    }
    return {prefix, rank};
  }

  // The sum of `own` over the threads before this one, and over all. Calls with no other barrier between swap buffers.
  DEVICE uint2 exclusive_sum(u32 own, int buffer) const {
    const int lane = thread() % 32, warp = thread() / 32;
    const u32 inclusive = warp_inclusive_sum(own);
    if (lane == 31) memory.warp_sums[buffer][warp] = inclusive;
    sync();
    const u32 of_warp = lane < THREADS / 32 ? memory.warp_sums[buffer][lane] : 0;
    return make_uint2(__reduce_add_sync(~0u, lane < warp ? of_warp : 0) + inclusive - own, __reduce_add_sync(~0u, of_warp));
  }

  template <class Source>
  DEVICE void write_topk(const Source& source, int topk, int* out) const {
    Threshold threshold = radix_select(source, topk, 0);
#pragma unroll 1
    for (int step = 0; step * RUN * THREADS < source.last; ++step) {
      const int place = RUN * (step * THREADS + thread());
      u32 keys[RUN], above = 0, equal = 0;
      const u32 exists = load_keys(source, place, keys);
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (keys[i] > threshold.key) above |= 1 << i;
        if (keys[i] == threshold.key) equal |= 1 << i;
      }
      above &= exists, equal &= exists;
      const uint2 sums = exclusive_sum(__popc(above) | __popc(equal) << 16, step % 2);  // two sums in one
      const int ties_before = min((int)(sums.x >> 16), threshold.ties), ties = min((int)(sums.y >> 16), threshold.ties);
      if (ties == 0) equal = 0;
      while (__popc(equal) > threshold.ties - ties_before) equal ^= highest_bit(equal);
      int slot = (sums.x & 0xFFFF) + ties_before;
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if ((above | equal) >> i & 1) out[slot++] = source.index(place + i);
      out += (sums.y & 0xFFFF) + ties, threshold.ties -= ties;
    }
    sync();
  }

  // Sets keys[i] from the score load(i), for i below `count`.
  template <int IN_FLIGHT, class Load>
  DEVICE void fill_keys(int count, Load load) const {
#pragma unroll 1
    for (int first = thread(); first < count; first += IN_FLIGHT * THREADS) {
      u32 bits[IN_FLIGHT];
#pragma unroll
      for (int j = 0; j < IN_FLIGHT; ++j) bits[j] = load(min(first + j * THREADS, count - 1));
#pragma unroll
      for (int j = 0; j < IN_FLIGHT; ++j)
        if (first + j * THREADS < count) memory.keys[first + j * THREADS] = key_of(bits[j]);
    }
    sync();
  }

  // A score that a few more than k of the row's should reach, judged from a sample.
  DEVICE float estimate_cutoff(const Row& row, int topk) const {
    const int length = row.last - row.first, stride = max(32, (length + CANDIDATES - 1) / CANDIDATES);
    const int samples = length / stride;
    const float expected = __fdividef(topk + stride, stride);
    const int rank = expected + 3.5f * expected * rsqrtf(expected);  // 3.5 standard deviations to spare
    fill_keys<SAMPLES_IN_FLIGHT>(samples, [&](int i) {
      // The offset is scrambled, so that no period in the scores biases the sample. The load brings its line to L2.
      const int place = row.first + i * stride + __umulhi(i * 0x9E3779B9u, stride);
      u32 bits;
      asm("ld.global.nc.L2::128B.b32 %0, [%1];" : "=r"(bits) : "l"(row.bits + place));
      return bits;
    });
    const u32 key = radix_select(Candidates{memory, samples}, min(rank, samples), 4).key;
    return __uint_as_float(key ^ ((int)~key >> 31 | 0x80000000));
  }

  // Sets a bit for each of these places whose score is not below the cutoff. Those past the last may get any bit.
  DEVICE void mark(const u32* bits, int places, float cutoff) const {
    constexpr int STEP = RUN * THREADS;
    float4 runs[RUNS_IN_FLIGHT][2];  // each is loaded again as soon as it is used
    const auto load = [&](int j, int place) {
      if (place < places) runs[j][0] = __ldg((const float4*)(bits + place)), runs[j][1] = __ldg((const float4*)(bits + place) + 1);
    };
#pragma unroll
    for (int j = 0; j < RUNS_IN_FLIGHT; ++j) runs[j][0] = runs[j][1] = float4{}, load(j, RUN * thread() + j * STEP);
#pragma unroll 1
    for (int first = RUN * thread(); first < places; first += RUNS_IN_FLIGHT * STEP) {
#pragma unroll
      for (int j = 0; j < RUNS_IN_FLIGHT; ++j) {
        const float4 low = runs[j][0], high = runs[j][1];
        const float scores[RUN] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        u32 marks = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i)
          if (!(scores[i] < cutoff)) marks |= 1 << i;
        if (first + j * STEP < places) ((unsigned char*)memory.keys)[(u32)first / RUN + j * THREADS] = marks;
        load(j, first + (j + RUNS_IN_FLIGHT) * STEP);
      }
    }
    sync();
  }

  // Adds the marked places from `first` to `places` to a list of `count` candidates, if they fit. Gives the new count.
  DEVICE int list_marked(int first, int places, int first_index, int count) const {
    const int words = (places + 31) / 32, each = (words + THREADS - 1) / THREADS | 1;  // odd, against bank conflicts
    const int begin = each * thread(), end = min(begin + each, words);
    const auto marks_of = [&](int word) {
      return memory.keys[word] & ~0u << max(first - 32 * word, 0) & ~0u >> max(32 * word + 32 - places, 0);
    };
    int own = 0;
#pragma unroll 1
    for (int word = begin; word < end; ++word) own += __popc(marks_of(word));
    const uint2 sums = exclusive_sum(own, 0);
    if (count + sums.y <= CANDIDATES) {
      int* slot = memory.indices + count + sums.x + own;
#pragma unroll 1
      for (int word = end - 1; word >= begin; --word)
        for (u32 marks = marks_of(word); marks; marks ^= highest_bit(marks)) *--slot = first_index + 32 * word + 31 - __clz(marks);
    }
    sync();
    return count + sums.y;
  }

  // Gathers the scores that reach a cutoff, and gives their number. It is 0 if they do not fit.
  DEVICE int gather_candidates(const Row& row, int topk) const {
    if (topk > CANDIDATES) return 0;
    const float cutoff = row.last - row.first > CANDIDATES ? estimate_cutoff(row, topk) : __uint_as_float(0xFF800000);
    int count = 0;
#pragma unroll 1
    for (int base = 0; base < row.last; base += 32 * CANDIDATES) {  // the keys' memory holds that many marks
      const int places = min(row.last - base, 32 * CANDIDATES);
      mark(row.bits + base, places, cutoff);
      count = list_marked(row.first - base, places, row.index(base), count);
      if (count > CANDIDATES) return 0;
    }
    const u32* const by_index = row.bits - row.index(0);
    fill_keys<GATHERS_IN_FLIGHT>(count, [&](int i) { return __ldg(by_index + memory.indices[i]); });
    return count;
  }

  // The blocks share the rows among them.
  DEVICE void select_rows(const Selection& p) const {
    for (int bin = thread(); bin < BINS; bin += THREADS) memory.histogram[bin] = 0;
    sync();
#pragma unroll 1
    for (int number = blockIdx.x; number < p.b * p.sq; number += gridDim.x) {
      const int batch = number / p.sq, s = number % p.sq;
      const int start = p.start ? min(max(p.start[batch * p.start_strides[0] + s * p.start_strides[1]], 0), p.sk) : 0;
      const int end = p.end ? min(max(p.end[batch * p.end_strides[0] + s * p.end_strides[1]], start), p.sk) : p.sk;
      const int length = end - start;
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
