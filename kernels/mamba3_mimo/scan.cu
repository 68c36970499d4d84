// Turns what each segment adds to the state into the state before it, in place. A thread has two pairs of channels.
#include "../mamba3_mimo/tiles.cuh"

constexpr int THREADS = 128, PIECES = P * N / 4, BLOCKS = (PIECES + THREADS - 1) / THREADS;
constexpr int AHEAD = 8;  // segments loaded at once, so that the serial walk waits for memory once in that many

struct Problem {
  float* states;                // [sequences, segments, H, P, N]
  const float *angles, *decay;  // [sequences, segments, H, A] and [sequences, segments, H]
  const float* initial;         // [sequences, H, P, N], or null
  float *final, *total_angle;   // the same and [sequences, H, A], or null
  int segments;
};

extern "C" __global__ void __launch_bounds__(THREADS) mamba3_scan(const __grid_constant__ Problem x) {
  const i64 own = blockIdx.x / BLOCKS, base = own / H * x.segments * H + own % H;
  const int place = (blockIdx.x % BLOCKS * THREADS + threadIdx.x) * 4, pair = place % N / 2;
  if (place >= P * N) return;
  Float4 state = {};
  Float2 total = {};
  if (x.initial) state = at<Float4>(x.initial + own * P * N + place);
  for (int first = 0; first < x.segments; first += AHEAD) {
    Float4 added[AHEAD];
    Float2 theta[AHEAD] = {};
    float decay[AHEAD];
    EACH(i, AHEAD) {
      const i64 slot = base + (i64)min(first + i, x.segments - 1) * H;
      added[i] = at<Float4>(x.states + slot * P * N + place), decay[i] = x.decay[slot];
      if (pair < A) theta[i] = at<Float2>(x.angles + slot * A + pair);
    }
    EACH(i, AHEAD) if (first + i < x.segments) {
      at<Float4>(x.states + (base + (i64)(first + i) * H) * P * N + place) = state;
      EACH(j, 2) {
        const float fading = fast_exp2(decay[i]), even = state.at[2 * j] * fading, odd = state.at[2 * j + 1] * fading;
        const float cos = fast_cos(theta[i].at[j]), sin = fast_sin(theta[i].at[j]);
        state.at[2 * j] = even * cos + odd * sin + added[i].at[2 * j];
        state.at[2 * j + 1] = odd * cos - even * sin + added[i].at[2 * j + 1];
        total.at[j] += theta[i].at[j];
        total.at[j] -= 2 * PI * rintf(total.at[j] * (0.5f / PI));
      }
    }
  }
  if (!x.final) return;
  at<Float4>(x.final + own * P * N + place) = state;
  if (place < 2 * A) at<Float2>(x.total_angle + own * A + pair) = total;
}
