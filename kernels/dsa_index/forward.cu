// DSA index scores on Hopper.
//
// Keys lie on the multiply's rows and (head, query) pairs on its 256 columns, head by head, so a thread holds
// every head of its queries and the ReLU-and-sum stays in its registers. Two warpgroups keep different queries
// in shared memory and share one stream of keys, which halves the traffic from L2. They take turns at the
// tensor cores: one sums and stores while the other multiplies.
//
// With ALTERNATES, one warpgroup can hold all the queries, as in decoding. Both then do, and take every other tile.
//
// With SELECTS, three spare warps meanwhile find the top-k of the scores that the launch before wrote. Scores outside a
// row's range are then never read, and may be left unwritten.
//
// Macros: ELEMENT, ELEMENT_BYTES, STEPS (32-byte steps along d), HEADS (a power of two), STAGES, RANGES,
// ALTERNATES, SELECTS.
#include "hopper.cuh"
#include "select.cuh"

constexpr int KEYS = 64, QUERIES = 256 / HEADS;  // of one warpgroup's tile
constexpr int CHUNKS = (STEPS + 3) / 4;          // 128 bytes of d each, the width of the swizzle
constexpr int Q_CHUNK = 256 * 128, K_CHUNK = KEYS * 128;
constexpr int TAIL = 3 < STEPS ? 3 : 0;          // steps still running when the turn is passed
constexpr int GROUP_OFFSET = ALTERNATES ? 0 : QUERIES;  // of the second warpgroup's queries
static_assert(!ALTERNATES || STAGES % 2 == 0, "a stage must always go to the same warpgroup");
#define MINUS_INFINITY __int_as_float(0xff800000)

struct Problem {
  float* out;
  const char* weights;
  const float* k_scale;
  const int *start, *end;
  i64 weight_strides[3], scale_strides[2], start_strides[2], end_strides[2];
  i64 units, units_per_block;  // a unit is a tile of keys against both warpgroups' queries
  int b, sq, sk, h;
  Selection earlier;
};

// A block's run of key tiles against one set of queries. Only the live ones are in any row's range.
struct Segment {
  int batch, query, first, last, live_first, live_last;
  int shared_start, shared_end;  // keys in every row's range

  // Takes the next segment off [unit, stop). The whole warp calls it.
  DEVICE Segment(const Problem& p, i64& unit, i64 stop) {
    const int tiles = (p.sk + KEYS - 1) / KEYS, sets = (p.sq + 2 * QUERIES - 1) / (2 * QUERIES);
    const int set = unit / tiles;
    // Neighbouring blocks share a batch item's keys. With ranges it matters more that long (late) rows start first.
    batch = RANGES ? set % p.b : set / sets;
    query = (RANGES ? sets - 1 - set / p.b : set % sets) * 2 * QUERIES;
    live_first = first = unit - (i64)set * tiles;
    live_last = last = min((i64)tiles, first + stop - unit);
    unit += last - first;
    shared_start = 0, shared_end = p.sk;
    if (RANGES) {
      int any_start = p.sk, any_end = 0;
      for (int s = query + threadIdx.x % 32; s < min(query + 2 * QUERIES, p.sq); s += 32) {
        const int from = max(start(p, s), 0), to = min(end(p, s), p.sk);
        if (from < to) any_start = min(any_start, from), any_end = max(any_end, to);
        shared_start = max(shared_start, from), shared_end = min(shared_end, to);
      }
      shared_start = __reduce_max_sync(~0u, shared_start), shared_end = __reduce_min_sync(~0u, shared_end);
      const int from = __reduce_min_sync(~0u, any_start) / KEYS, to = (__reduce_max_sync(~0u, any_end) + KEYS - 1) / KEYS;
      if (SELECTS) {  // nothing is filled, so the block takes its share of the live tiles instead
        const i64 live = max(to - from, 0);
        live_first = from + first * live / tiles, live_last = from + last * live / tiles;
      } else {
        live_first = min(max(from, first), last), live_last = min(max(to, live_first), last);
      }
    }
  }
  DEVICE int start(const Problem& p, int s) const { return p.start[batch * p.start_strides[0] + s * p.start_strides[1]]; }
  DEVICE int end(const Problem& p, int s) const { return p.end[batch * p.end_strides[0] + s * p.end_strides[1]]; }
  DEVICE float* row(const Problem& p, int s) const { return p.out + ((i64)batch * p.sq + s) * p.sk; }
};

struct Shared {
  u32 base;  // the swizzle repeats every 1024 bytes
  DEVICE u32 q(int group) const { return base + group * CHUNKS * Q_CHUNK; }
  DEVICE u32 k(int stage) const { return q(2) + stage * CHUNKS * K_CHUNK; }
  DEVICE u32 k_full(int stage) const { return k(STAGES) + 8 * stage; }
  DEVICE u32 k_free(int stage) const { return k_full(STAGES + stage); }
  DEVICE u32 q_full(int group) const { return k_free(STAGES + group); }
  DEVICE u32 q_free(int group) const { return q_full(2 + group); }
  DEVICE u32 selection() const { return k(STAGES) + 128; }
};

struct PipelineState {
  int stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

DEVICE float weight(const Problem& p, int s, int batch, int head) {
  if (s >= p.sq || head >= p.h) return 0;
  const i64 index = s * p.weight_strides[0] + batch * p.weight_strides[1] + head * p.weight_strides[2];
#if ELEMENT_BYTES == 1
  return ((const float*)p.weights)[index];
#else
  float value;
  asm("cvt.f32." TEXT(ELEMENT) " %0, %1;" : "=f"(value) : "h"(((const unsigned short*)p.weights)[index]));
  return value;
#endif
}

DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));  // fmaxf would turn NaN into 0
  return x;
}

// A warp writes −∞ over those tiles of a row.
DEVICE void fill(const Problem& p, float* row, int first_tile, int last_tile) {
  const int lane = threadIdx.x % 32, stop = min(last_tile * KEYS, p.sk);
  const float x = MINUS_INFINITY;
  if (p.sk % 4 == 0)
    for (int t = first_tile * KEYS + 4 * lane; t < stop; t += 128) __stcs((float4*)(row + t), make_float4(x, x, x, x));
  else
    for (int t = first_tile * KEYS + lane; t < stop; t += 32) __stcs(row + t, x);
}

// Warp 0 loads keys, warp 1 loads queries, and warps 2 and 3 fill the tiles that no row's range reaches. With SELECTS,
// warp 0 does all the loading.
DEVICE void produce(const Problem& p, const TensorMap& q, const TensorMap& k, Shared shared, i64 unit, i64 stop) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  constexpr int CHUNK_WIDTH = 128 / ELEMENT_BYTES;
  PipelineState state;
  int q_parity = 0;
  while (unit < stop) {
    const Segment segment(p, unit, stop);
    if (warp == !SELECTS && lane == 0 && segment.live_first < segment.live_last) {
      q_parity ^= 1;
      // There is no room for a second set of queries, so the next one waits in L2.
      for (int part = 0; part < 2 * CHUNKS; ++part)
        tma_prefetch(q, part % CHUNKS * CHUNK_WIDTH, segment.query + part / CHUNKS * GROUP_OFFSET, 0, segment.batch);
      for (int group = 0; group < 2; ++group) {
        const u32 full = shared.q_full(group);
        barrier_wait(shared.q_free(group), q_parity);
        barrier_expect(full, CHUNKS * Q_CHUNK);
        for (int c = 0; c < CHUNKS; ++c)
          tma_load(shared.q(group) + c * Q_CHUNK, q, full, c * CHUNK_WIDTH, segment.query + group * GROUP_OFFSET, 0, segment.batch);
      }
    }
    if (warp == 0 && lane == 0) {
      for (int tile = segment.live_first; tile < segment.live_last; ++tile, state.advance()) {
        const u32 full = shared.k_full(state.stage);
        barrier_wait(shared.k_free(state.stage), state.parity ^ 1);
        barrier_expect(full, CHUNKS * K_CHUNK);
        for (int c = 0; c < CHUNKS; ++c)
          tma_load(shared.k(state.stage) + c * K_CHUNK, k, full, c * CHUNK_WIDTH, tile * KEYS, 0, segment.batch);
      }
    } else if (RANGES && !SELECTS && warp >= 2) {
      for (int s = segment.query + warp - 2; s < min(segment.query + 2 * QUERIES, p.sq); s += 2) {
        fill(p, segment.row(p, s), segment.first, segment.live_first);
        fill(p, segment.row(p, s), segment.live_last, segment.last);
      }
    }
    __syncwarp();
  }
}

// The sum of two lanes' `low` for the lower of them, and of their `high` for the other.
DEVICE float trade(float low, float high, int apart) {
  const bool is_high = threadIdx.x & apart;
  return (is_high ? high : low) + __shfl_xor_sync(~0u, is_high ? low : high, apart);
}

// The ReLU, the weighted sum over heads, and the store. `query` and `key` are the first that this thread stores.
template <bool EDGE>
DEVICE void epilogue(const Problem& p, const Segment& segment, const float (&acc)[128], const float (&w)[32][2],
                   const float (&scale)[2], float* out, int query, int key) {
  constexpr int OCTETS = QUERIES < 8 ? 1 : QUERIES / 8;
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    float sum[4] = {};
#pragma unroll
    for (int j = octet; j < 32; j += OCTETS)
#pragma unroll
      for (int i = 0; i < 4; ++i) sum[i] = fmaf(relu(acc[4 * j + i]), w[j][i % 2], sum[i]);
    // With fewer than 8 queries, neighbouring lanes hold other heads of the same ones. Each ends with its own sums.
    if (QUERIES < 8) sum[0] = trade(sum[0], sum[2], 2), sum[1] = trade(sum[1], sum[3], 2);
    if (QUERIES < 4) sum[0] = trade(sum[0], sum[1], 1);
#pragma unroll
    for (int i = 0; i < (QUERIES < 8 ? QUERIES / 2 : 4); ++i) {
      const int down = 8 * octet + i % 2, across = 8 * (i / 2), s = query + down, t = key + across;
      float value = ELEMENT_BYTES == 1 ? sum[i] * scale[i / 2] : sum[i];
      if (EDGE && (s >= p.sq || t >= p.sk)) continue;
      if (EDGE && RANGES && (t < segment.start(p, s) || t >= segment.end(p, s))) value = MINUS_INFINITY;
      __stcs(out + (i64)down * p.sk + across, value);
    }
  }
}

DEVICE void consume(const Problem& p, Shared shared, int group, i64 unit, i64 stop) {
  const int lane = threadIdx.x % 32, column = 2 * (lane % 4), row = threadIdx.x % 128 / 32 * 16 + lane / 4;
  const int own_key = row + (QUERIES < 8 ? lane / 2 % 2 * 8 : 0), own_query = QUERIES < 4 ? lane % 2 : 0;
  PipelineState state;
  int q_parity = 0;
  float acc[128];
  if (!ALTERNATES && group == 1) pingpong_arrive(1);
  while (unit < stop) {
    const Segment segment(p, unit, stop);
    if (segment.live_first == segment.live_last) continue;
    const int first_query = segment.query + group * GROUP_OFFSET, query = first_query + column % QUERIES;
    float w[32][2];
#pragma unroll
    for (int j = 0; j < 32; ++j)
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int place = QUERIES < 8 ? 8 * j + column : 8 * j;
        w[j][e] = weight(p, query + 8 * j % QUERIES + e, segment.batch, place / QUERIES);
      }
    float* const out = segment.row(p, query + own_query);
    barrier_wait(shared.q_full(group), q_parity);
    q_parity ^= 1;

    for (int tile = segment.live_first; tile < segment.live_last; ++tile, state.advance()) {
      if (ALTERNATES && state.stage % 2 != group) continue;
      const int key = tile * KEYS + own_key;
      float scale[2] = {1, 1};
      if (ELEMENT_BYTES == 1)
        for (int r = 0; r < (QUERIES < 8 ? 1 : 2); ++r)
          scale[r] = p.k_scale[min(key + 8 * r, p.sk - 1) * p.scale_strides[0] + segment.batch * p.scale_strides[1]];
      const u64 keys = operand(shared.k(state.stage)), queries = operand(shared.q(group));
      barrier_wait(shared.k_full(state.stage), state.parity);
      if (!ALTERNATES) pingpong_wait(1 + group);
      mma_begin();
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {  // an operand counts in 16 bytes
        const int chunk = step / 4, within = 2 * (step % 4);
        mma_64x256(acc, keys + chunk * K_CHUNK / 16 + within, queries + chunk * Q_CHUNK / 16 + within, step > 0);
        if (step + 1 == STEPS - TAIL) mma_commit();
      }
      mma_commit();
      if (TAIL) mma_wait_for_all_but_one();
      if (!ALTERNATES) pingpong_arrive(2 - group);
      mma_wait(acc);
      if (lane == 0) {
        barrier_arrive(shared.k_free(state.stage));
        if (!ALTERNATES && tile + 1 == segment.live_last) barrier_arrive(shared.q_free(group));
      }
      if (first_query + QUERIES <= p.sq && tile * KEYS >= segment.shared_start && (tile + 1) * KEYS <= segment.shared_end)
        epilogue<false>(p, segment, acc, w, scale, out + key, query + own_query, key);
      else
        epilogue<true>(p, segment, acc, w, scale, out + key, query + own_query, key);
    }
    if (ALTERNATES) {
      __syncwarp();
      if (lane == 0) barrier_arrive(shared.q_free(group));
    }
  }
  if (!ALTERNATES && group == 0) pingpong_wait(1);  // takes the last pass, so that no barrier is left half complete
}

extern "C" __global__ void __launch_bounds__(384, 1) dsa_index_forward(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ Problem p) {
  extern __shared__ char memory[];
  const Shared shared{(shared_address(memory) + 1023) & ~1023u};
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage)
      barrier_init(shared.k_full(stage), 1), barrier_init(shared.k_free(stage), ALTERNATES ? 4 : 8);
    for (int group = 0; group < 2; ++group) barrier_init(shared.q_full(group), 1), barrier_init(shared.q_free(group), 4);
    barrier_init_fence();
  }
  __syncthreads();
  const i64 unit = blockIdx.x * p.units_per_block, stop = min(unit + p.units_per_block, p.units);
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);  // tells the compiler that a warp agrees on it
  if (group == 2) {
    setmaxnreg_dec<40>();
    if (SELECTS && threadIdx.x >= 288)
      Team<96, 3>{*(SelectionMemory*)(memory + (shared.selection() - shared_address(memory)))}.select_rows(p.earlier);
    else
      produce(p, q, k, shared, unit, stop);
  } else {
    setmaxnreg_inc<232>();  // 128 of them accumulate and 64 hold weights
    consume(p, shared, group, unit, stop);
  }
}
