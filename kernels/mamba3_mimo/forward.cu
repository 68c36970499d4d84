// Mamba-3 MIMO's forward. A block is one warpgroup, and walks one segment of one head with 64 columns of v.
//
// The state [P, N] stays in registers, where it is both an accumulator and a left operand. TMA brings a chunk's inputs
// two chunks ahead, and q and k are rotated where they land. Angles are counted in turns from the segment's start.
// Without the macro OUTPUTS, a block only finds what its segment adds to the state; scan.cu joins those.
#include "../mamba3_mimo/tiles.cuh"

constexpr int HALVES = (N + 63) / 64, ANGLE_HALVES = (A + 31) / 32, THREADS = 128;

struct Problem {
  const WEIGHT *q_bias, *k_bias, *mimo_v, *mimo_z, *mimo_o, *skip;
  const float *adt, *dt, *trap;
  const int* cu_seqlens;
  const float* initial;                       // [sequences, segments, H, P, N], or null
  float *final, *total_angle, *total_decay;   // the same, [sequences, segments, H, A] and [sequences, segments, H]
  DATA* y;
  int tokens, segments;
};

struct Stage {
  Byte keys[HALVES * TILE], angles[ANGLE_HALVES * C * 128], v[C * 128];
#if OUTPUTS
  Byte queries[HALVES * TILE], z[GATE ? C * 128 : 1024];
#endif
};
constexpr int STAGE_BYTES = sizeof(Stage) - (OUTPUTS && !GATE ? 1024 : 0);

// Of THREADS tokens at a time. Decay is a log2, from the start of a token's chunk; `read` and `write` are a token's
// weights on the state before its chunk and in the state after it.
struct Factors { float dt[THREADS], decay[THREADS], own[THREADS], later[THREADS], read[THREADS], write[THREADS]; };

struct Shared {
  Stage stages[2];
  Byte mixing[TILE];
  float q_bias[R][128], k_bias[R][128], mimo_v[R][64], mimo_z[R][64], mimo_o[R][64];
  Factors factors;
  u64 full[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Schedule {
  float adt, dt, trap, next_dt, next_trap;

  // A token past the segment weighs nothing, and one at its end still looks ahead into the next.
  DEVICE void load(const Problem& x, i64 row, int token, int end, int length) {
    adt = dt = trap = next_dt = next_trap = 0;
    if (token < end) adt = x.adt[row + token], dt = x.dt[row + token], trap = x.trap[row + token];
    if (token < end && token + 1 < length) next_dt = x.dt[row + token + 1], next_trap = x.trap[row + token + 1];
  }

  DEVICE void store(Factors& factors, int thread) const {
    float decay = adt;
    UNROLL for (int apart = 1; apart < C; apart *= 2) {
      const float earlier = __shfl_up_sync(~0u, decay, apart, C);
      if (thread % C >= apart) decay += earlier;
    }
    decay *= LOG2E;
    const float own = sigmoid(trap) * dt, later = own + sigmoid(-next_trap) * next_dt;
    factors.dt[thread] = dt, factors.decay[thread] = decay, factors.own[thread] = own, factors.later[thread] = later;
    factors.read[thread] = fast_exp2(decay);
    factors.write[thread] = later * fast_exp2(__shfl_sync(~0u, decay, C - 1, C) - decay);
  }
};

// To the nearest whole number, by the rounding of a sum, since the unit that rounds is the one that is busy with sines.
DEVICE float fraction(float turns) { return turns - __fadd_rn(__fadd_rn(turns, 12582912.0f), -12582912.0f); }

// A thread has 8 channels of every eighth token. `turns` are its four angles before the chunk, and then after it.
DEVICE void rotate(Shared& shared, Stage& stage, const float* dt, float (&turns)[4], int warp, int lane) {
  const int piece = 4 * warp + lane / 8, place = swizzled(lane % 8, piece);
  const bool rotates = A == 64 || 4 * piece < A;
  float cos[OCTETS][4], sin[OCTETS][4];
  EACH(u, OCTETS) {
    Float4 raw = {};
    if (rotates) raw = at<Float4>(stage.angles + piece / 8 * C * 128 + u * 1024 + place);
    const float step = rotates ? dt[8 * u + lane % 8] : 0;
    EACH(i, 4) {
      float sum = half_tanh(raw.at[i]) * step;
      UNROLL for (int apart = 1; apart < 8; apart *= 2)
        asm volatile("{ .reg .pred has; .reg .f32 x; shfl.sync.up.b32 x|has, %0, %1, 0x1800, -1;"
                     "@has add.f32 %0, %0, x; }"
            : "+f"(sum) : "r"(apart));
      sum = fraction(sum + turns[i]);
      turns[i] = __shfl_sync(~0u, sum, 7, 8);
      cos[u][i] = fast_cos(2 * PI * sum), sin[u][i] = fast_sin(2 * PI * sum);
    }
  }
  if (N < 128 && 8 * piece >= N) return;

  const auto turn = [&](Byte* tiles, const float (&bias)[R][128]) {
    Byte* const mine = tiles + piece / 8 * TILE + place;
    Vector<u32, 4> raw[8];
    EACH(j, 8) raw[j] = at<Vector<u32, 4>>(mine + j * 1024);
    EACH(r, R) {
      const Vector<float, 8> offset = at<Vector<float, 8>>(&bias[r][8 * piece]);
      EACH(u, OCTETS) {
        Vector<u32, 4>& pairs = raw[r * OCTETS + u];
        EACH(i, 4) pairs.at[i] = rotated(pairs.at[i], offset.at[2 * i], offset.at[2 * i + 1], cos[u][i], sin[u][i]);
        at<Vector<u32, 4>>(mine + (r * OCTETS + u) * 1024) = pairs;
      }
    }
  };
  turn(stage.keys, shared.k_bias);
#if OUTPUTS
  turn(stage.queries, shared.q_bias);
#endif
}

// A thread's two rows of a result are the neighbouring columns 16 · warp + 2 · (lane / 4) + h of v.
struct Tokens {
  u32 both[OCTETS][2];
  DEVICE Tokens(const Byte* tile, int warp, int lane) {
    EACH(u, OCTETS) EACH(e, 2)
      both[u][e] = at<u32>(tile + u * 1024 + swizzled(lane % 4 * 2 + e, 2 * warp + lane / 16) + lane / 4 % 4 * 4);
  }
  DEVICE float operator()(int j, int h, int e) const { return unpack(both[j % OCTETS][e], h); }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) mamba3_forward(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap z, const __grid_constant__ TensorMap angles, const __grid_constant__ Problem x) {
  extern __shared__ __align__(1024) Byte memory[];
  Shared& shared = at<Shared>(memory);
  const int thread = threadIdx.x, warp = warp_number(), lane = thread % 32, pair = lane % 4 * 2;
  const int slot = blockIdx.x / SLICES, left = blockIdx.x % SLICES * 64, column = 16 * warp + lane / 4 * 2;
  const int head = slot % H, segment = slot / H % x.segments, sequence = slot / H / x.segments;
  const int start = x.cu_seqlens ? x.cu_seqlens[sequence] : sequence * x.tokens;
  const int length = x.cu_seqlens ? x.cu_seqlens[sequence + 1] - start : x.tokens;
  const int span = ((length + C - 1) / C + x.segments - 1) / x.segments * C;
  const int begin = min(segment * span, length), end = min(begin + span, length);
  const i64 row = x.cu_seqlens ? (i64)head * x.tokens + start : ((i64)sequence * H + head) * x.tokens;
  const bool has_column = P % 64 == 0 || left + column < P;

  // Each warp starts some of the copies, so that none falls behind. Boxes may reach into the next head; what comes from
  // there only meets results that are never stored.
  const auto fetch = [&](int first, int number) {
    if (first >= end || !is_first_lane()) return;
    Stage& stage = shared.stages[number];
    const u32 full = shared_address(&shared.full[number]);
    const int token = start + first, channel = head / (H / G) * N;
    if (warp == 0) {
      barrier_expect(full, STAGE_BYTES);
      EACH(i, ANGLE_HALVES)
        tma_load(shared_address(stage.angles + i * C * 128), angles, full, 2 * head * A + 64 * i, token, 0, 0);
    } else if (warp == 1) {
      EACH(i, HALVES) tma_load(shared_address(stage.keys + i * TILE), k, full, channel + 64 * i, token, 0, 0);
    } else if (warp == 2) {
      tma_load(shared_address(stage.v), v, full, head * P + left, token, 0, 0);
#if OUTPUTS
      if (GATE) tma_load(shared_address(stage.z), z, full, head * P + left, token, 0, 0);
    } else {
      EACH(i, HALVES) tma_load(shared_address(stage.queries + i * TILE), q, full, channel + 64 * i, token, 0, 0);
#endif
    }
  };
  if (thread == 0) {
    EACH(i, 2) barrier_init(shared_address(&shared.full[i]), 1);
    barrier_init_fence();
  }
  __syncthreads();
  EACH(i, 2) fetch(begin + i * C, i);

  Schedule schedule;
  schedule.load(x, row, begin + thread, end, length);
  const float skip = SKIP ? x.skip[head].get() : 0;
  Accumulator state[HALVES] = {};
  const i64 corner = ((i64)slot * P + left + column) * N + pair;
  if (x.initial && has_column) EACH(j, N / 8) EACH(h, 2) {
    const Float2 both = at<Float2>(x.initial + corner + h * N + 8 * j);
    EACH(e, 2) state[j / 8][j % 8 * 4 + 2 * h + e] = both.at[e];
  }
  float weights[R][5] = {};
  EACH(r, R) {
    const int n = (head * R + r) * N + thread, p = (head * R + r) * P + left + thread;
    if (thread < N) weights[r][0] = x.q_bias[n].get(), weights[r][1] = x.k_bias[n].get();
    if (thread < 64 && left + thread < P)
      weights[r][2] = x.mimo_v[p].get(), weights[r][3] = x.mimo_o[p].get(),
      weights[r][4] = GATE ? x.mimo_z[p].get() : 0;
  }
  EACH(r, R) {
    shared.q_bias[r][thread] = weights[r][0], shared.k_bias[r][thread] = weights[r][1];
    // silu(2g) is g · (1 + tanh g). So mimo_z is halved, and mimo_o takes over that half of the factor g.
    if (thread < 64) {
      shared.mimo_v[r][thread] = weights[r][2], shared.mimo_z[r][thread] = weights[r][4] / 2;
      shared.mimo_o[r][thread] = GATE ? weights[r][3] * weights[r][4] / 2 : weights[r][3];
    }
  }

  // Decay is `owed` to the state, as a log2, and paid only once it is large. fp16 has no range to spare for that.
  constexpr float MOST_OWED = is_bf16(DATA{}) ? 16 : -1;
  float turns[4] = {}, total_decay = 0, owed = 0;
  for (int first = begin, count = 0; first < end; first += C, ++count) {
    const int now = count * C % THREADS;
    if (now == 0) {
      schedule.store(shared.factors, thread);
      __syncthreads();
    }
    Stage& stage = shared.stages[count % 2];
    const Factors& factors = shared.factors;
    const auto of_token = [&](const float* factor, int j, int e) {
      return at<Float2>(factor + now + j % OCTETS * 8 + pair).at[e];
    };
    const auto of_rank = [&](const float (&weight)[R][64], int j, int h) {
      return at<Float2>(&weight[j / OCTETS][column]).at[h];
    };
    barrier_wait(shared_address(&shared.full[count % 2]), count / 2 % 2);
    if (end - first < C) clear_tokens(stage.keys, sizeof(Stage), end - first);
    rotate(shared, stage, factors.dt + now, turns, warp, lane);

    const Tokens value(stage.v, warp, lane);
    const float owed_before = fast_exp2(owed);
    total_decay += factors.decay[now + C - 1], owed += factors.decay[now + C - 1];
    Fragments written, before[HALVES];
    if (OUTPUTS) EACH(i, HALVES) pack_all(before[i], state[i]), pin(before[i]);
    if (!(fabsf(owed) <= MOST_OWED)) {
      EACH(i, HALVES) EACH(n, 32) state[i][n] *= fast_exp2(owed);
      owed = 0;
    }
    EACH(i, HALVES) pin(state[i]);
    Accumulator scaled;
    EACH(j, 8) EACH(h, 2) EACH(e, 2)
          scaled[4 * j + 2 * h + e] =
              value(j, h, e) * (of_token(factors.write, j, e) * fast_exp2(-owed)) * of_rank(shared.mimo_v, j, h);
    pack_all(written, scaled), pin(written);
    async_fence();
    __syncthreads();

    mma_begin();
#if OUTPUTS
    Accumulator scores, out;
    mma<N / 16>(scores, Along(stage.queries), Along(stage.keys), false);
    mma<N < 64 ? N / 16 : 4>(out, before[0], Along(stage.queries), false);
    if constexpr (HALVES > 1) mma<N / 16 - 4>(out, before[HALVES - 1], Along(stage.queries + TILE), true);
    mma_commit();
#endif
    EACH(i, HALVES) mma(state[i], written, Down(stage.keys + i * TILE), true);
    mma_commit();

#if OUTPUTS
    const Mask mask(factors.decay + now, factors.own + now, factors.later + now, warp, lane);
    mma_wait_for_all_but_one(), pin(scores), pin(out);
    mask.apply(scaled, scores);
    store_tile<false>(shared.mixing, scaled, warp, lane);
    Fragments values;
    EACH(j, 8) EACH(h, 2) EACH(e, 2) scaled[4 * j + 2 * h + e] = value(j, h, e) * of_rank(shared.mimo_v, j, h);
    pack_all(values, scaled), pin(values);
    const Tokens gate(GATE ? stage.z : stage.v, warp, lane);
    EACH(j, 8) EACH(h, 2) EACH(e, 2) {
      float& sum = out[4 * j + 2 * h + e];
      sum *= of_token(factors.read, j, e) * owed_before;
      if (SKIP) sum += skip * scaled[4 * j + 2 * h + e];
    }
    pin(out);
    async_fence();
#endif
    mma_wait(state[0]), pin(state[HALVES - 1]);
    __syncthreads();

#if OUTPUTS
    mma_begin();
    mma(out, values, Along(shared.mixing), true);
    mma_commit();
#endif
    fetch(first + 2 * C, count % 2);
    if (now == 0) schedule.load(x, row, first + THREADS + thread, end, length);
#if OUTPUTS
    EACH(j, 8) EACH(h, 2) EACH(e, 2) {
      const float gain = of_rank(shared.mimo_o, j, h);
      scaled[4 * j + 2 * h + e] = GATE ? gain + gain * rough_tanh(gate(j, h, e) * of_rank(shared.mimo_z, j, h)) : gain;
    }
    pin(scaled);
    mma_wait(out);
    DATA* const y = x.y + ((i64)(start + first + pair) * H + head) * P + left + column;
    EACH(u, OCTETS) EACH(e, 2) {
      float sum[2] = {};
      EACH(h, 2) {
        EACH(r, R) sum[h] += out[4 * (r * OCTETS + u) + 2 * h + e] * scaled[4 * (r * OCTETS + u) + 2 * h + e];
        if (GATE) sum[h] *= gate(u, h, e);
      }
      if (has_column && 8 * u + pair + e < end - first) at<u32>(y + (8 * u + e) * H * P) = pack(sum[0], sum[1]);
    }
#endif
  }

  if (!x.final) return;
  // The state leaves as the next token would see it, with the angles counted from there.
  float* const theta = shared.factors.dt;
  if (lane % 8 == 0) EACH(i, 4) theta[16 * warp + lane / 2 + i] = 2 * PI * turns[i];
  __syncthreads();
  if (left == 0 && thread < A) x.total_angle[(i64)slot * A + thread] = theta[thread];
  if (left == 0 && thread == 0 && !OUTPUTS) x.total_decay[slot] = total_decay;
  if (has_column) EACH(j, N / 8) EACH(h, 2) {
    const float angle = theta[4 * j + lane % 4], fading = fast_exp2(owed);
    const float cos = fast_cos(angle) * fading, sin = fast_sin(angle) * fading;
    const float even = state[j / 8][j % 8 * 4 + 2 * h], odd = state[j / 8][j % 8 * 4 + 2 * h + 1];
    at<Float2>(x.final + corner + h * N + 8 * j) = {even * cos + odd * sin, odd * cos - even * sin};
  }
}
