// The backward of the DSA index scores on Hopper: one kernel for dq and dweights, and one for dk.
//
// A tile is 128 (head, query) pairs against 128 keys. A block keeps one side of it, X, in registers, and streams the
// other, Y, through shared memory. With g for the upstream gradient, each tile adds
//
//   u += (X·Yᵀ > 0 ? factor : 0) · Y       for dq, X is q and the factor is g; then dq = w·u and dw = q·u
//                                          for dk, X is k and the factor is g·w; then dk = u
//
// Two warpgroups hold half of X each, and take turns at the tensor cores. A third loads Y, and rounds g to 16 bits in
// the order in which the others need it. Nothing is added atomically, so every run gives the same bits.
//
// Macros: ELEMENT, ELEMENT_BYTES (2), D, HEADS (a power of two from 2), STAGES, RANGES, FOR_KEYS.
#include "hopper.cuh"

constexpr int TILE = 128, QUERIES = TILE / HEADS;
constexpr int STEPS = (D + 15) / 16, CHUNKS = (D + 63) / 64, CHUNK_BYTES = TILE * 128;
constexpr int ROW_WORDS = TILE / 2 + 16;           // of a row in fragment order, padded against bank conflicts
constexpr int KEY_WORDS = (QUERIES + 1) / 2;       // of one key's g
constexpr int FACTOR_WORDS = FOR_KEYS ? TILE / 2 + TILE * KEY_WORDS : QUERIES * ROW_WORDS;
using u16 = unsigned short;

struct Problem {
  const float* upstream;
  const u16 *q, *weights, *k;
  const int *start, *end;
  u16 *dq, *dweights, *dk;
  i64 upstream_strides[3], q_strides[3], weight_strides[3], k_strides[2], start_strides[2], end_strides[2];
  int b, sq, sk, h;
};

struct Shared {
  char y[STAGES][CHUNKS][CHUNK_BYTES];
  u32 factors[STAGES][FACTOR_WORDS];  // for dq, g by query; for dk, w and then g by key
  u64 full[STAGES], free[STAGES];
  int bounds[2][12];
};

// A block's side of the tiles starts at query or key `origin`. It meets the other side's tiles first ≤ tile < last.
struct Work {
  int batch, origin, first, last;
  DEVICE int query(int tile) const { return FOR_KEYS ? tile * QUERIES : origin; }
  DEVICE int key(int tile) const { return FOR_KEYS ? origin : tile * TILE; }
};

DEVICE int2 range_of(const Problem& p, int batch, int s) {
  if (s >= p.sq) return make_int2(0, 0);
  return make_int2(max(p.start[batch * p.start_strides[0] + s * p.start_strides[1]], 0),
                   min(p.end[batch * p.end_strides[0] + s * p.end_strides[1]], p.sk));
}

DEVICE u16 weight_of(const Problem& p, int batch, int s, int head) {
  return s < p.sq && head < p.h ? p.weights[s * p.weight_strides[0] + batch * p.weight_strides[1] + head * p.weight_strides[2]] : 0;
}

DEVICE const float* upstream_at(const Problem& p, int batch, int s, int t) {
  return p.upstream + batch * p.upstream_strides[0] + s * p.upstream_strides[1] + t * p.upstream_strides[2];
}

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." TEXT(ELEMENT) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float widen(u16 x) {
  float value;
  asm("cvt.f32." TEXT(ELEMENT) " %0, %1;" : "=f"(value) : "h"(x));
  return value;
}

// Where a tile's column goes, so that a thread's 32 columns are four loads of 16 bytes.
DEVICE int fragment_order(int column) { return column & 0x61 | (column & 6) << 2 | (column & 24) >> 2; }

// The whole block calls it. With ranges, the longest blocks come first: late queries, and early keys.
DEVICE Work find_work(const Problem& p, Shared& shared) {
  const int sets = (p.sq + QUERIES - 1) / QUERIES, tiles = (p.sk + TILE - 1) / TILE, count = FOR_KEYS ? tiles : sets;
  const int batch = RANGES ? blockIdx.x % p.b : blockIdx.x / count, number = RANGES ? blockIdx.x / p.b : blockIdx.x % count;
  Work work{batch, FOR_KEYS ? number * TILE : (sets - 1 - number) * QUERIES, 0, FOR_KEYS ? sets : tiles};
  if (RANGES) {
    int first = work.last, last = 0;
    const int stop = FOR_KEYS ? p.sq : work.origin + QUERIES;
    for (int s = work.query(0) + threadIdx.x; s < stop; s += 384) {
      const int2 range = range_of(p, batch, s);
      if (range.x >= range.y) continue;
      if (!FOR_KEYS)
        first = min(first, range.x / TILE), last = max(last, (range.y + TILE - 1) / TILE);
      else if (range.x < work.origin + TILE && range.y > work.origin)
        first = min(first, s / QUERIES), last = max(last, s / QUERIES + 1);
    }
    shared.bounds[0][threadIdx.x / 32] = __reduce_min_sync(~0u, first);
    shared.bounds[1][threadIdx.x / 32] = __reduce_max_sync(~0u, last);
    __syncthreads();
    work.first = __reduce_min_sync(~0u, shared.bounds[0][threadIdx.x % 12]);
    work.last = __reduce_max_sync(~0u, shared.bounds[1][threadIdx.x % 12]);
  }
  return work;
}

// A thread takes one key of each tile. It reads g for up to 16 queries at a time, so that the loads are in flight together.
DEVICE void produce(const Problem& p, const TensorMap& y, Shared& shared, const Work& work) {
  constexpr int BATCH = QUERIES < 16 ? QUERIES : 16;
  const int thread = threadIdx.x % 128;
  for (int tile = work.first, stage = 0, parity = 1; tile < work.last; ++tile) {
    const int query = work.query(tile), key = work.key(tile) + thread;
    const u32 full = shared_address(shared.full + stage);
    u32* const factors = shared.factors[stage];
    barrier_wait(shared_address(shared.free + stage), parity);
    if (thread == 0) {
      barrier_expect(full, CHUNKS * CHUNK_BYTES);
      for (int c = 0; c < CHUNKS; ++c) tma_load(shared_address(shared.y[stage][c]), y, full, 64 * c, FOR_KEYS ? query : key, 0, work.batch);
    }
    __syncwarp();
    const u16 weight = FOR_KEYS ? weight_of(p, work.batch, query + thread % QUERIES, thread / QUERIES) : 0;
    const float* source = upstream_at(p, work.batch, query, key);
#pragma unroll 1
    for (int first = 0; first < QUERIES; first += BATCH) {
      const int2 range = RANGES ? range_of(p, work.batch, query + first + thread % BATCH) : int2{};
      const int rows = key < p.sk ? p.sq - query - first : 0;
      float g[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i, source += p.upstream_strides[1]) g[i] = i < rows ? __ldg(source) : 0;
#pragma unroll
      for (int i = 0; RANGES && i < BATCH; ++i)
        if ((key < __shfl_sync(~0u, range.x, i)) | (key >= __shfl_sync(~0u, range.y, i))) g[i] = 0;
#pragma unroll
      for (int i = 0; i < BATCH; i += FOR_KEYS ? 2 : 1) {
        if (FOR_KEYS)
          factors[TILE / 2 + thread * KEY_WORDS + (first + i) / 2] = pack(g[i], g[(i + 1) % BATCH]);
        else
          ((u16*)(factors + (first + i) * ROW_WORDS))[fragment_order(thread)] = pack(g[i], 0);
      }
    }
    if (FOR_KEYS) ((u16*)factors)[fragment_order(thread)] = weight;
    barrier_arrive(full);
    const int s = work.query(tile + 3) + thread % QUERIES, t = work.key(tile + 3) + thread / QUERIES * QUERIES;
    if (tile + 3 < work.last && s < p.sq && t < p.sk) asm volatile("prefetch.global.L2 [%0];" ::"l"(upstream_at(p, work.batch, s, t)));
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
}

// acc (+)= A[64,16] · B, with A in four registers. TRANSPOSED says that B's rows lie along the summed axis.
template <int TRANSPOSED, int N>
DEVICE void mma(float (&acc)[N], const u32* a, u64 b, bool accumulate) {
#define MMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." TEXT(ELEMENT) "." TEXT(ELEMENT) " {" TEN() TEN(1) TEN(2)
#define MMA_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)accumulate), "n"(TRANSPOSED)
  if constexpr (N == 64)
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %69, 0;" MMA(128) TEN(3) TEN(4) TEN(5)
                 "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, keep, 1, 1, %70; }" : ACC_64(acc, 0) : MMA_INPUTS);
  else
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %37, 0;" MMA(64)
                 "%30,%31}, {%32,%33,%34,%35}, %36, keep, 1, 1, %38; }" : ACC_16(acc, 0), ACC_16(acc, 16) : MMA_INPUTS);
}

// In all of these, item 2j + r is a thread's pair of columns 8j + 2·(lane % 4) in its row r. Floats take two places each.
struct Consumer {
  u32 x[4 * STEPS], masked[32];
  float scores[64], u[32 * CHUNKS];

  DEVICE void accumulate(const Shared& shared, int stage) {
    const u64 y = operand(shared_address(shared.y[stage])) + ((CHUNK_BYTES / 16ull - 1) << 16);  // the chunks' distance
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step) mma<1>(u, masked + 4 * step, y + step * 16 * 128 / 16, true);
  }

  // One turn at the tensor cores: the sum for the tile before, and this tile's scores. It is passed on a little early.
  template <bool HAS_PREVIOUS>
  DEVICE void multiply(Shared& shared, int group, int stage, int parity, int previous) {
    const u64 y = operand(shared_address(shared.y[stage]));
    barrier_wait(shared_address(shared.full + stage), parity);
    pingpong_wait(1 + group);
    mma_begin();
    if (HAS_PREVIOUS) accumulate(shared, previous);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      if (step == (STEPS > 4 ? STEPS - 4 : 0)) mma_commit();
      mma<0>(scores, x + 4 * step, y + step / 4 * CHUNK_BYTES / 16 + 2 * (step % 4), step > 0);
    }
    mma_commit();
    mma_wait_for_all_but_one();
    pingpong_arrive(2 - group);
    mma_wait(scores), mma_wait(u);
    if (HAS_PREVIOUS && threadIdx.x % 32 == 0) barrier_arrive(shared_address(shared.free + previous));
  }

  // `row` is the first of this thread's keys, or the query that its two heads share.
  DEVICE void mask(const u32* factors, int row) {
    const int quad = threadIdx.x % 4;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const uint4 loaded = ((const uint4*)(factors + (FOR_KEYS ? 0 : row * ROW_WORDS)))[4 * part + quad];
      const u32 by_column[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
      for (int item = 8 * part; item < 8 * part + 8; ++item) {
        u32 factor = by_column[item / 2 % 4];
        if (FOR_KEYS) {
          const int word = KEY_WORDS < 4 ? quad % KEY_WORDS : item / 2 * 4 % KEY_WORDS + quad;
          asm("mul.rn." TEXT(ELEMENT) "x2 %0, %0, %1;" : "+r"(factor) : "r"(factors[TILE / 2 + (row + item % 2 * 8) * KEY_WORDS + word]));
        }
        if (!(scores[2 * item] > 0)) factor &= 0xFFFF0000;
        if (!(scores[2 * item + 1] > 0)) factor &= 0xFFFF;
        masked[item] = factor;
      }
    }
  }
};

DEVICE void consume(const Problem& p, Shared& shared, const Work& work, int group) {
  const int quad = threadIdx.x % 4, pair = threadIdx.x / 4;  // a thread has a pair of X's rows
  const int row = FOR_KEYS ? pair / 8 * 16 + pair % 8 : pair % QUERIES, head = pair / QUERIES * 2, own = work.origin + row;
  const auto exists = [&](int r) { return FOR_KEYS ? own + 8 * r < p.sk : own < p.sq && head + r < p.h; };
  Consumer c;
#pragma unroll
  for (int item = 0; item < 4 * STEPS; ++item) {
    const int r = item % 2, channel = item / 2 * 8;
    const u16* const vector = FOR_KEYS ? p.k + (own + 8 * r) * p.k_strides[0] + work.batch * p.k_strides[1]
                                       : p.q + own * p.q_strides[0] + work.batch * p.q_strides[1] + (head + r) * p.q_strides[2];
    c.x[item] = exists(r) && channel < D ? __ldg((const u32*)(vector + channel) + quad) : 0;
  }
  const u16 weights[2] = {FOR_KEYS ? u16() : weight_of(p, work.batch, own, head), FOR_KEYS ? u16() : weight_of(p, work.batch, own, head + 1)};
#pragma unroll
  for (float& sum : c.u) sum = 0;

  if (work.first < work.last) {
    int stage = 0, parity = 0;
    if (group == 1) pingpong_arrive(1);
    c.multiply<false>(shared, group, stage, parity, 0);
    c.mask(shared.factors[stage], row);
#pragma unroll 1
    for (int tile = work.first + 1; tile < work.last; ++tile) {
      const int previous = stage;
      if (++stage == STAGES) stage = 0, parity ^= 1;
      c.multiply<true>(shared, group, stage, parity, previous);
      c.mask(shared.factors[stage], row);
    }
    if (group == 0) pingpong_wait(1);  // takes the last pass, so that no barrier is left half complete
    mma_begin();
    c.accumulate(shared, stage);
    mma_commit();
    mma_wait(c.u);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const i64 place = FOR_KEYS ? (i64)(own + 8 * r) * p.b + work.batch : ((i64)own * p.b + work.batch) * p.h + head + r;
    u32* const out = (u32*)((FOR_KEYS ? p.dk : p.dq) + place * D) + quad;
    const float weight = FOR_KEYS ? 1 : widen(weights[r]);
    float dot = 0;
#pragma unroll
    for (int j = 0; j < D / 8; ++j) {
      const float low = c.u[4 * j + 2 * r], high = c.u[4 * j + 2 * r + 1];
      if (exists(r)) out[4 * j] = pack(weight * low, weight * high);
      dot = fmaf(widen(c.x[2 * j + r]), low, fmaf(widen(c.x[2 * j + r] >> 16), high, dot));
    }
    if (FOR_KEYS) continue;
    dot += __shfl_xor_sync(~0u, dot, 1);
    dot += __shfl_xor_sync(~0u, dot, 2);
    if (exists(r) && quad == 0) p.dweights[place] = pack(dot, 0);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) dsa_index_backward(const __grid_constant__ TensorMap y, const __grid_constant__ Problem p) {
  extern __shared__ char memory[];
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));  // the swizzle repeats every 1024 bytes
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage)
      barrier_init(shared_address(shared.full + stage), 1 + 128), barrier_init(shared_address(shared.free + stage), 8);
    barrier_init_fence();
  }
  __syncthreads();
  const Work work = find_work(p, shared);
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // tells the compiler that a warp agrees on it
  if (group == 2) {
    setmaxnreg_dec<56>();
    produce(p, y, shared, work);
  } else {
    setmaxnreg_inc<224>();
    consume(p, shared, work, group);
  }
}
