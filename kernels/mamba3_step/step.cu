// One token of Mamba-3 MIMO. A block has one head of one sequence, so no other block touches its part of the state.
//
// The time goes into reading and writing h. Its loads start first, and the rotation is worked out while they travel.
// Macros: PAIRWISE; THREADS; WIDTH, the channels of h in one access; LANES, the threads along a
// row of h; DEPTH, the rows that a thread has in flight.
#include "../mamba3_mimo/elements.cuh"

// Strides are macros too, named after the tensor, so that most of an address is a constant.
template <class T, i64 S0, i64 S1 = 0, i64 S2 = 0, i64 S3 = 0> struct View {
  T* data;
  DEVICE T& operator()(i64 i, i64 j = 0, i64 k = 0, i64 l = 0) const { return data[i * S0 + j * S1 + k * S2 + l * S3]; }
};

struct Problem {
  View<f32, STATE_ANGLE_STRIDES> state_angle;
  View<float, STATE_H_STRIDES> state_h;
  View<DATA, STATE_K_STRIDES> state_k;
  View<DATA, STATE_V_STRIDES> state_v;
  View<DATA, Q_STRIDES> q;
  View<DATA, K_STRIDES> k;
  View<DATA, V_STRIDES> v;
  View<WEIGHT, Q_BIAS_STRIDES> q_bias;
  View<WEIGHT, K_BIAS_STRIDES> k_bias;
  View<WEIGHT, MIMO_V_STRIDES> mimo_v;
  View<WEIGHT, MIMO_O_STRIDES> mimo_o;
  View<f32, ANGLES_STRIDES> angles;
  View<f32, ADT_STRIDES> adt;
  View<f32, DT_STRIDES> dt;
  View<f32, TRAP_STRIDES> trap;
  View<DATA, Z_STRIDES> z;
  View<WEIGHT, MIMO_Z_STRIDES> mimo_z;
  View<WEIGHT, D_STRIDES> skip;
  View<DATA, (i64)H * P, P, 1> y;
};

using Piece = Vector<float, WIDTH>;

constexpr int ROWS = THREADS / LANES, PIECES = (N / WIDTH + LANES - 1) / LANES;
constexpr int PAIRS = N / 2, HALF = THREADS / 2;  // half the threads rotate pairs, and the others scale columns

// h[p, n] gains Σ_r new_value[p][r] · new_key[r][n], and likewise the old.
// y[p] is Σ_r,n gain[p][r] · query[r][n] · h[p, n].
struct Shared {
  alignas(16) float query[R][N], new_key[R][N], old_key[R][N];
  alignas(16) float gain[P][R], new_value[P][R], old_value[P][R];
  float skipped[P], decay;
};

// The compiler would split this one in four.
DEVICE void store(float* target, const Vector<float, 4>& x) {
  asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(x.at[0]), "f"(x.at[1]), "f"(x.at[2]),
               "f"(x.at[3]));
}
DEVICE void store(float* target, const Vector<float, 1>& x) { *target = x.at[0]; }

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// 2π is split in two, so that whole turns come off without error.
DEVICE float wrap(float theta) {
  const float turns = rintf(theta * (0.5f / PI));
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -2 * PI, theta));
}

DEVICE void rotate_pair(const Problem& x, Shared& shared, int b, int head, int pair) {
  const float dt = x.dt(b, head).get();
  const int group = head / (H / G), n[2] = {PAIRWISE ? 2 * pair : pair, PAIRWISE ? 2 * pair + 1 : PAIRS + pair};
  float theta = 0, rate = 0, query[R][2], key[R][2], old[R][2];
  if (A == PAIRS || pair < A) theta = x.state_angle(b, head, pair).get(), rate = x.angles(b, head, pair).get();
#pragma unroll
  for (int r = 0; r < R; ++r)
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      query[r][e] = x.q(b, r, group, n[e]).get() + x.q_bias(head, r, n[e]).get();
      key[r][e] = x.k(b, r, group, n[e]).get() + x.k_bias(head, r, n[e]).get();
      old[r][e] = x.state_k(b, r, head, n[e]).get();
    }
  theta = wrap(theta) + PI * tanhf(rate) * dt;
  if (A == PAIRS || pair < A) x.state_angle(b, head, pair).set(theta);
  const float within = wrap(theta), cos = __cosf(within), sin = __sinf(within);
#pragma unroll
  for (int r = 0; r < R; ++r)
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      DATA rounded;  // as the next token will see it
      rounded.set(key[r][e] * cos + (e ? key[r][0] : -key[r][1]) * sin);
      x.state_k(b, r, head, n[e]) = rounded;
      shared.new_key[r][n[e]] = rounded.get();
      shared.old_key[r][n[e]] = old[r][e];
      shared.query[r][n[e]] = query[r][e] * cos + (e ? query[r][0] : -query[r][1]) * sin;
    }
}

DEVICE void scale_column(const Problem& x, Shared& shared, int b, int head, int p) {
  const float dt = x.dt(b, head).get(), trap = x.trap(b, head).get(), decay = expf(x.adt(b, head).get());
  const DATA value = x.v(b, head, p);
  const float old = x.state_v(b, head, p).get(), z = GATE ? x.z(b, head, p).get() : 0;
  const float skip = SKIP ? x.skip(head).get() : 0;
  float scale_v[R], scale_o[R], scale_z[R], skipped = 0;
#pragma unroll
  for (int r = 0; r < R; ++r) {
    scale_v[r] = x.mimo_v(head, r, p).get(), scale_o[r] = x.mimo_o(head, r, p).get();
    scale_z[r] = GATE ? x.mimo_z(head, r, p).get() : 0;
  }
  x.state_v(b, head, p) = value;
#pragma unroll
  for (int r = 0; r < R; ++r) {
    const float gate = z * scale_z[r], gain = GATE ? scale_o[r] * gate * sigmoid(gate) : scale_o[r];
    shared.gain[p][r] = gain;
    shared.new_value[p][r] = sigmoid(trap) * dt * value.get() * scale_v[r];
    shared.old_value[p][r] = decay * sigmoid(-trap) * dt * old * scale_v[r];
    skipped += gain * scale_v[r];
  }
  shared.skipped[p] = SKIP ? skip * value.get() * skipped : 0;
  if (p == 0) shared.decay = decay;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) mamba3_step(const __grid_constant__ Problem x) {
  __shared__ Shared shared;
  const int b = blockIdx.x / H, head = blockIdx.x % H, thread = threadIdx.x, lane = thread % LANES;
  const int row = thread / LANES;
  const auto has_row = [](int p) { return P % (ROWS * DEPTH) == 0 || p < P; };
  const auto has_channel = [](int n) { return N % (LANES * WIDTH) == 0 || n < N; };
  Piece h[DEPTH][PIECES];
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
#pragma unroll
      for (int j = 0; j < PIECES; ++j) {
        const int p = first + i * ROWS + row, n = (j * LANES + lane) * WIDTH;
        if (has_row(p) && has_channel(n)) h[i][j] = reinterpret_cast<const Piece&>(x.state_h(b, head, p, n));
      }
  };

  load(0);
  // Unrolled, or the compiler would hoist work on dt, and wait for that before it starts the other loads.
#pragma unroll
  for (int first = 0; first < PAIRS; first += HALF)
    if (thread < HALF && first + thread < PAIRS) rotate_pair(x, shared, b, head, first + thread);
#pragma unroll
  for (int first = 0; first < P; first += HALF)
    if (thread >= HALF && first + thread - HALF < P) scale_column(x, shared, b, head, first + thread - HALF);
  __syncthreads();

  const float decay = shared.decay;
  for (int first = 0; first < P; first += ROWS * DEPTH) {
    if (first) load(first);
    float y[DEPTH] = {};
#pragma unroll
    for (int j = 0; j < PIECES; ++j) {
      const int n = (j * LANES + lane) * WIDTH;
      if (!has_channel(n)) continue;
      Piece query[R], new_key[R], old_key[R];
#pragma unroll
      for (int r = 0; r < R; ++r) {
        query[r] = reinterpret_cast<const Piece&>(shared.query[r][n]);
        new_key[r] = reinterpret_cast<const Piece&>(shared.new_key[r][n]);
        old_key[r] = reinterpret_cast<const Piece&>(shared.old_key[r][n]);
      }
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        const int p = first + i * ROWS + row;
        if (!has_row(p)) continue;
        Piece next;
#pragma unroll
        for (int e = 0; e < WIDTH; ++e) {
          float sum = decay * h[i][j].at[e], reader = 0;
#pragma unroll
          for (int r = 0; r < R; ++r) {
            sum += shared.old_value[p][r] * old_key[r].at[e];
            sum += shared.new_value[p][r] * new_key[r].at[e];
            reader += shared.gain[p][r] * query[r].at[e];
          }
          next.at[e] = sum;
          y[i] += reader * sum;
        }
        store(&x.state_h(b, head, p, n), next);
      }
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const int p = first + i * ROWS + row;
#pragma unroll
      for (int apart = LANES / 2; apart; apart /= 2) y[i] += __shfl_xor_sync(~0u, y[i], apart);
      if (lane == 0 && has_row(p)) x.y(b, head, p).set(y[i] + shared.skipped[p]);
    }
  }
}
