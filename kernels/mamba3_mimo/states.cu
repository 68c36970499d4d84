// The serial part of the backward: the state before each chunk, and the gradient of the state after it.
//
// A block is one warpgroup with 64 columns and 64 channels of one head, in one direction. Forwards it adds up keys
// times values, and backwards queries times the outputs' gradient. Storing the results is what takes the time.
#include "../mamba3_mimo/tiles.cuh"

constexpr int THREADS = 128, HALVES = (N + 63) / 64;
constexpr int READ = 3, WRITE = 4;  // rows of triton_tiles.py's `factors`

struct Problem {
  const WEIGHT *q_bias, *k_bias, *mimo_v, *mimo_z, *mimo_o;
  const int* cu_seqlens;
  const float *total_angle, *initial, *d_final;  // the last two may be null
  DATA *states, *d_states;
  float* d_initial;  // or null
  int tokens, sequences;
};

struct Stage { Byte keys[TILE], theta[C * 128], values[C * 128], z[C * 128], factors[1024]; };
struct Shared {
  Stage stages[STAGES];
  Byte leaving[TILE];
  u64 full[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <bool REVERSE>
DEVICE void walk(Shared& shared, const Problem& x, const TensorMap& keys, const TensorMap& values, const TensorMap& z,
                 const TensorMap& theta, const TensorMap& factors) {
  constexpr bool GATED = GATE && REVERSE;
  const int thread = threadIdx.x, warp = warp_number(), lane = thread % 32, pair = lane % 4 * 2;
  const int block = blockIdx.x / 2, near = block % HALVES * 64, left = block / HALVES % SLICES * 64;
  const int own = block / (HALVES * SLICES), head = own % H, sequence = own / H;
  // As triton_schedule.locate numbers them.
  int start = sequence * x.tokens, length = x.tokens, steps = (length + C - 1) / C, begin = sequence * steps;
  if (x.cu_seqlens) {
    start = x.cu_seqlens[sequence], length = x.cu_seqlens[sequence + 1] - start;
    begin = (sequence ? start / C : 0) + sequence;
    steps = (sequence == x.sequences - 1 ? x.tokens : start + length) / C + sequence + 1 - begin;
  }

  // Boxes may reach into the next head. What comes from there only meets results that are never stored.
  const auto fetch = [&](int step) {
    if (warp != 0 || step >= steps || !is_first_lane()) return;
    Stage& stage = shared.stages[step % STAGES];
    const u32 full = shared_address(&shared.full[step % STAGES]);
    const int number = REVERSE ? steps - 1 - step : step, token = start + number * C;
    const int tile = (begin + number) * H + head;
    barrier_expect(full, TILE + (2 + GATED) * C * 128 + 256);
    tma_load(shared_address(stage.keys), keys, full, head / (H / G) * N + near, token, 0, 0);
    tma_load(shared_address(stage.theta), theta, full, near, 0, tile, 0);
    tma_load(shared_address(stage.values), values, full, head * P + left, token, 0, 0);
    if (GATED) tma_load(shared_address(stage.z), z, full, head * P + left, token, 0, 0);
    tma_load(shared_address(stage.factors), factors, full, 0, READ, tile, 0);
  };
  EACH(i, STAGES - 1) fetch(i);

  // A thread rotates one piece of 8 channels in every sixteenth row.
  const int piece = thread % 8, channel = near + 8 * piece, column = left + 16 * warp + lane / 4;
  float bias[4][8] = {}, gain[R][2] = {}, half[R][2] = {};
  if (channel < N) EACH(i, 4) EACH(n, 8)
    bias[i][n] = (REVERSE ? x.q_bias : x.k_bias)[(head * R + (thread / 8 + 16 * i) / C) * N + channel + n].get();
  EACH(r, R) EACH(h, 2) if (column + 8 * h < P) {
    const int place = (head * R + r) * P + column + 8 * h;
    half[r][h] = GATED ? x.mimo_z[place].get() / 2 : 1;  // silu(2g) is g · (1 + tanh g)
    gain[r][h] = (REVERSE ? x.mimo_o : x.mimo_v)[place].get() * half[r][h];
  }

  Accumulator state = {};
  const i64 corner = ((i64)own * P + column) * N + near + pair;
  if (const float* const initial = REVERSE ? x.d_final : x.initial) EACH(j, 8) {
    const int angle = near / 2 + 4 * j + lane % 4;
    const float turned = REVERSE && angle < A ? x.total_angle[(i64)own * A + angle] : 0;
    const float cos = REVERSE ? fast_cos(turned) : 1, sin = REVERSE ? fast_sin(turned) : 0;
    EACH(h, 2) if (near + 8 * j < N && column + 8 * h < P) {
      const Float2 both = at<Float2>(initial + corner + 8 * h * N + 8 * j);
      state[4 * j + 2 * h] = both.at[0] * cos - both.at[1] * sin;
      state[4 * j + 2 * h + 1] = both.at[0] * sin + both.at[1] * cos;
    }
  }

  for (int step = 0; step < steps; ++step) {
    const int number = REVERSE ? steps - 1 - step : step, count = length - number * C;
    Stage& stage = shared.stages[step % STAGES];
    store_tile<false>(shared.leaving, state, warp, lane);
    barrier_wait(shared_address(&shared.full[step % STAGES]), step / STAGES % 2);
    if (count < C) clear_tokens(stage.keys, TILE + 3 * C * 128, count);

    constexpr int TOKENS = (C + 15) / 16;
    float cos[TOKENS][4], sin[TOKENS][4];
    EACH(i, TOKENS) {
      const Float4 angles = at<Float4>(stage.theta + swizzled((thread / 8 + 16 * i) % C, piece));
      EACH(n, 4) cos[i][n] = fast_cos(angles.at[n]), sin[i][n] = fast_sin(angles.at[n]);
    }
    Vector<u32, 4> raw[4];
    EACH(i, 4) raw[i] = at<Vector<u32, 4>>(stage.keys + swizzled(thread / 8, piece) + i * 2048);
    EACH(i, 4) {
      EACH(n, 4)
        raw[i].at[n] =
            rotated(raw[i].at[n], bias[i][2 * n], bias[i][2 * n + 1], cos[i % TOKENS][n], sin[i % TOKENS][n]);
      at<Vector<u32, 4>>(stage.keys + swizzled(thread / 8, piece) + i * 2048) = raw[i];
    }

    const auto factor = [&](int row, int token) {
      return stage.factors + swizzled(row - READ, token / 4) + token % 4 * 4;
    };
    ByToken value, gate;
    load_tokens(value, stage.values, warp, lane);
    if (GATED) load_tokens(gate, stage.z, warp, lane);
    Accumulator scaled;
    EACH(j, 8) EACH(h, 2) EACH(e, 2) {
      const int r = j / OCTETS, u = j % OCTETS;
      const float weighted = value[h][u][e] * at<Float2>(factor(REVERSE ? READ : WRITE, 8 * u + pair)).at[e];
      const float g = gain[r][h];
      scaled[4 * j + 2 * h + e] =
          GATED ? weighted * gate[h][u][e] * (g + g * rough_tanh(gate[h][u][e] * half[r][h])) : weighted * g;
    }
    Fragments added;
    pack_all(added, scaled), pin(added);
    const float fading = at<float>(factor(READ, C - 1));
    EACH(i, 32) state[i] *= fading;
    pin(state);
    async_fence();
    __syncthreads();

    mma_begin();
    mma(state, added, Down(stage.keys), true);
    mma_commit();
    fetch(step + STAGES - 1);
    DATA* const target =
        (REVERSE ? x.d_states : x.states) + (((i64)(begin + number) * H + head) * P + left) * N + channel;
    Float4 rows[4];
    EACH(i, 4) rows[i] = at<Float4>(shared.leaving + swizzled(16 * warp + 4 * i + lane / 8, piece));
    EACH(i, 4)
      if (const int row = 16 * warp + 4 * i + lane / 8; (N % 64 == 0 || channel < N) && (P % 64 == 0 || left + row < P))
        at<Float4>(target + row * N) = rows[i];
    __syncwarp();
    mma_wait(state);
  }

  if (REVERSE && x.d_initial) EACH(j, 8) EACH(h, 2) if (near + 8 * j < N && column + 8 * h < P)
    at<Float2>(x.d_initial + corner + 8 * h * N + 8 * j) = {state[4 * j + 2 * h], state[4 * j + 2 * h + 1]};
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) mamba3_states(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const __grid_constant__ TensorMap z, const __grid_constant__ TensorMap d_y, const __grid_constant__ TensorMap theta,
    const __grid_constant__ TensorMap factors, const __grid_constant__ Problem x) {
  extern __shared__ __align__(1024) Byte memory[];
  Shared& shared = at<Shared>(memory);
  if (threadIdx.x == 0) {
    EACH(i, STAGES) barrier_init(shared_address(&shared.full[i]), 1);
    barrier_init_fence();
  }
  __syncthreads();
  if (blockIdx.x % 2) walk<true>(shared, x, q, d_y, z, theta, factors);
  else walk<false>(shared, x, k, v, z, theta, factors);
}
