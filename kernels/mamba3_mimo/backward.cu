// Mamba-3 MIMO's gradients, given the state before each chunk and the gradient of the state after it.
//
// A block has one chunk, and goes through the heads that share its q and k, 64 columns of v at a time. The two
// warpgroups mirror each other. The *query side* has Q, the outputs' gradient and the state; the *key side* has K, the
// values and the state's gradient. Each puts its tiles in shared memory, and finds the gradients of its own inputs.
//
// A result over channels comes as two accumulators, of the even and of the odd ones, whose row h is pair
// 16 · warp + 2 · (lane / 4) + h. So a thread has both members of a pair, for all ranks, and rotates them by itself.
#include "../mamba3_mimo/tiles.cuh"

constexpr int THREADS = 256, QUERIES = 0, KEYS = 1, MEMBERS = H / G * SLICES;
constexpr int THETA_ROW = 68;  // floats; the padding keeps a thread's tokens on different banks
// A block's shares of the weights' gradients for one head and slice, in the order of the threads that hold them.
constexpr int BIASES = 0, MIMO_V = 256 * R, MIMO_Z = 320 * R, MIMO_O = 384 * R, SKIPS = 448 * R, SHARES = SKIPS + 4;

struct Problem {
  const DATA *operand[2], *v, *z, *d_y;  // arrays of two are by side
  const WEIGHT *bias[2], *mimo_v, *mimo_z, *mimo_o, *skip;
  const float *angles, *dt;
  const i64* chunks;  // these three are triton_tiles.py's
  const float *theta, *factors, *d_total_angle;
  DATA *d_operand[2], *d_v, *d_z;
  float *d_angles, *d_weights, *from_values, *from_keys;  // the last two are for triton_schedule.finish
  int tokens;
};

struct Factors { float decay[C], own[C], later[C], read[C], write[C]; };

// One head's small inputs. The gradients of v and z pass through the tiles of v and z on their way out.
struct Stage {
  Byte v[C * 128], z[C * 128], d_y[C * 128];
  float theta[C][THETA_ROW];
  WEIGHT bias[2][R][128], mimo_v[R][64], mimo_z[R][64], mimo_o[R][64];
  Factors factors;
};

struct Shared {
  Byte states[2][2][2 * TILE];  // [stage][side]
  Byte raw[2][2 * TILE], rotated[2][2 * TILE], values[2][TILE], mixing[TILE], d_scores[TILE];
  Stage stages[2];
  // Sums for the gradients of the factors: over a row or a warp's rows of the mask's, and over a warp's columns of v.
  float row_sums[64], diagonal[64], column_sums[4][C], through_state[2][4][C];
  Float4 d_theta[OCTETS][128];  // the query side's share
  Float2 turned[128];
  u64 full[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Copies ROWS rows of PIECES times 16 bytes. What lies beyond `rows` or `pieces` becomes zeros.
template <int ROWS, int PIECES, class Place>
DEVICE void copy(void* target, Place place, const void* source, int row_bytes, int rows, int pieces, int thread) {
  EACH(i, (ROWS * PIECES + THREADS - 1) / THREADS) {
    const u32 number = i * THREADS + thread, row = number / PIECES, piece = number % PIECES;
    const bool exists = (int)row < rows && (int)piece < pieces;
    if (ROWS * PIECES % THREADS == 0 || number < ROWS * PIECES)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target) + place(row, piece)),
                   "l"((const Byte*)source + (exists ? row * row_bytes + 16 * piece : 0)), "r"(exists ? 16 : 0)
                   : "memory");
  }
}
template <int ROW_BYTES>
struct Plain {
  DEVICE int operator()(int row, int piece) const { return row * ROW_BYTES + 16 * piece; }
};
struct Swizzled { DEVICE int operator()(int row, int piece) const { return piece / 8 * TILE + swizzled(row, piece); } };

// Adds up four neighbouring lanes' values, and stores each lane's quarter of the sums.
template <int COUNT> DEVICE void store_quad_sums(float* target, const float (&x)[COUNT], int thread) {
  float half[COUNT / 2];
  Vector<float, COUNT / 4> quarter;
  const auto trade = [thread](float low, float high, int apart) {
    return (thread & apart ? high : low) + __shfl_xor_sync(~0u, thread & apart ? low : high, apart);
  };
  EACH(i, COUNT / 2) half[i] = trade(x[i], x[COUNT / 2 + i], 2);
  EACH(i, COUNT / 4) quarter.at[i] = trade(half[i], half[COUNT / 4 + i], 1);
  at<Vector<float, COUNT / 4>>(target + thread * (COUNT / 4)) = quarter;
}

DEVICE void warp_mma(float (&acc)[4], const u32 (&a)[4], u32 low, u32 high) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TEXT(DATA) "." TEXT(DATA)
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : ACC_4(acc, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high));
}

// Named barriers. The key side does not wait at MIXED for the query side, which needs its masked tiles only later.
constexpr int BOTH_SIDES = 1, KEY_SIDE = 2, MIXED = 3;
DEVICE void meet() { pingpong_wait(BOTH_SIDES); }

template <int SIDE> struct Side {
  Shared& shared;
  const Problem& x;
  const TensorMap &states, &d_states;
  const int warp, lane = threadIdx.x % 32, thread = 32 * warp + lane, pair = lane % 4 * 2;
  const int chunk = blockIdx.x / G, group = blockIdx.x % G;
  const int first = x.chunks[4 * (i64)chunk], count = x.chunks[4 * (i64)chunk + 1];
  int head, left;
  i64 unit;  // the number of this chunk, head and slice
  Stage* stage;
  ByToken cos, sin, d_theta;
  Accumulator d_raw[2] = {};  // [even or odd]

  // The thread's four channels in row 8j + pair + e of two tiles.
  DEVICE Vector<u32, 2>& channels(Byte* tiles, int j, int e) const {
    return at<Vector<u32, 2>>(tiles + warp / 2 * TILE + j * 1024 + swizzled(pair + e, 4 * warp + lane / 8) +
                              lane / 4 % 2 * 8);
  }
  DEVICE void load_fragments(u32 (&even)[4], u32 (&odd)[4], Byte* tiles, int k) const {
    EACH(i, 2) {
      const Vector<u32, 2> low = channels(tiles, 2 * k + i, 0), high = channels(tiles, 2 * k + i, 1);
      EACH(h, 2) even[2 * i + h] = __byte_perm(low.at[h], high.at[h], 0x5410);
      EACH(h, 2) odd[2 * i + h] = __byte_perm(low.at[h], high.at[h], 0x7632);
    }
  }

  DEVICE void store_tokens(DATA* target, Byte* tile, const ByToken& values) const {
    EACH(u, OCTETS)
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(token_rows(tile, u, warp, lane)),
          "r"(pack(values[0][u][0], values[0][u][1])), "r"(pack(values[1][u][0], values[1][u][1]))
          : "memory");
    __syncwarp();
    EACH(i, (C + 15) / 16) {
      const int token = 16 * i + lane / 2, piece = 2 * warp + lane % 2;
      if (token < count && (P % 64 == 0 || left + 8 * piece < P))
        at<Float4>(target + ((i64)(first + token) * H + head) * P + left + 8 * piece) =
            at<Float4>(tile + swizzled(token, piece));
    }
  }
  DEVICE float of_rank(const WEIGHT (&weight)[R][64], int j, int h) const {
    return weight[j / OCTETS][16 * warp + 8 * h + lane / 4].get();
  }
  DEVICE float of_token(const float* factor, int j, int e) const {
    return at<Float2>(factor + j % OCTETS * 8 + pair).at[e];
  }
  DEVICE void scale_by_state(Accumulator& acc) const {
    EACH(j, 8) EACH(h, 2) EACH(e, 2)
      acc[4 * j + 2 * h + e] *= of_token(SIDE == KEYS ? stage->factors.write : stage->factors.read, j, e);
  }
  DEVICE void store_token_sums(float* target, const float (&sums)[OCTETS][2]) const {
    EACH(u, OCTETS) {
      const Float2 both = {lane_sum<4, 16>(sums[u][0]), lane_sum<4, 16>(sums[u][1])};
      if (lane < 4) at<Float2>(target + 8 * u + pair) = both;
    }
  }

  DEVICE void fetch(int member) const {
    constexpr int BYTES = sizeof(WEIGHT);
    const int head = group * (H / G) + member / SLICES, left = member % SLICES * 64, tile = chunk * H + head;
    const int all = 128 * SIDE + thread, columns = P % 64 ? min(P - left, 64) : 64;
    if (SIDE == KEYS && warp == 0 && is_first_lane()) {
      const u32 full = shared_address(&shared.full[member % 2]);
      barrier_expect(full, 4 * TILE);
      EACH(side, 2) EACH(i, 2)
          tma_load(shared_address(shared.states[member % 2][side] + i * TILE), side ? d_states : states, full, 64 * i,
                   left, tile, 0);
    }
    Stage& next = shared.stages[member % 2];
    const i64 token = ((i64)(count ? first : 0) * H + head) * P + left;
    const int weight = head * R * P + left;
    // The small copies start at different threads, so that most warps skip each.
    const auto from = [all](int start) { return (all + THREADS - start) % THREADS; };
    copy<C, 8>(next.v, Swizzled{}, x.v + token, 2 * H * P, count, columns / 8, all);
    copy<C, 8>(next.d_y, Swizzled{}, x.d_y + token, 2 * H * P, count, columns / 8, from(128));
    if (GATE) copy<C, 8>(next.z, Swizzled{}, x.z + token, 2 * H * P, count, columns / 8, from(128));
    copy<C, 16>(next.theta, Plain<4 * THETA_ROW>{}, x.theta + (i64)tile * C * A, 4 * A, C, A / 4, all);
    EACH(side, 2)
      copy<R, 8 * BYTES>(next.bias[side], Plain<128 * BYTES>{}, x.bias[side] + head * R * N, N * BYTES, R,
                         N * BYTES / 16, from(128 * side));
    const auto copy_weights = [&](void* target, const WEIGHT* source, int start) {
      copy<R, 4 * BYTES>(target, Plain<64 * BYTES>{}, source + weight, P * BYTES, R, columns * BYTES / 16, from(start));
    };
    copy_weights(next.mimo_v, x.mimo_v, 64), copy_weights(next.mimo_o, x.mimo_o, 192);
    if (GATE) copy_weights(next.mimo_z, x.mimo_z, 224);
    copy<1, 5 * C / 4>(&next.factors, Plain<0>{}, x.factors + (i64)tile * 5 * C, 0, 1, 5 * C / 4, from(96));
  }

  DEVICE void rotate() {
    EACH(u, OCTETS) EACH(e, 2) {
      const Float2 theta = at<Float2>(&stage->theta[8 * u + pair + e][16 * warp + lane / 4 * 2]);
      EACH(h, 2) cos[h][u][e] = fast_cos(theta.at[h]), sin[h][u][e] = fast_sin(theta.at[h]);
    }
    Vector<u32, 2> raw[8][2];
    Vector<WEIGHT, 4> bias[R];
    EACH(j, 8) EACH(e, 2) raw[j][e] = channels(shared.raw[SIDE], j, e);
    EACH(r, R) bias[r] = at<Vector<WEIGHT, 4>>(&stage->bias[SIDE][r][32 * warp + lane / 4 * 4]);
    EACH(j, 8) EACH(e, 2) {
      const Vector<WEIGHT, 4>& offset = bias[j / OCTETS];
      EACH(h, 2) raw[j][e].at[h] = rotated(raw[j][e].at[h], offset.at[2 * h].get(), offset.at[2 * h + 1].get(),
                                           cos[h][j % OCTETS][e], sin[h][j % OCTETS][e]);
      channels(shared.rotated[SIDE], j, e) = raw[j][e];
    }
  }

  // The values v · mimo_v, or the gradient of the outputs before their gate.
  DEVICE void spread_values() const {
    ByToken v, z, d_y;
    Accumulator spread;
    load_tokens(v, stage->v, warp, lane);
    if (SIDE == KEYS) {
      EACH(j, 8) EACH(h, 2) EACH(e, 2) spread[4 * j + 2 * h + e] = v[h][j % OCTETS][e] * of_rank(stage->mimo_v, j, h);
    } else {
      load_tokens(d_y, stage->d_y, warp, lane);
      if (GATE) load_tokens(z, stage->z, warp, lane);
      float d_skip = 0;
      EACH(r, R) EACH(h, 2) {
        const float half = GATE ? of_rank(stage->mimo_z, r * OCTETS, h) / 2 : 1;
        const float gain = of_rank(stage->mimo_o, r * OCTETS, h) * half;
        float sum = 0;
        EACH(u, OCTETS) EACH(e, 2) {
          float& d_out = spread[4 * (r * OCTETS + u) + 2 * h + e];
          d_out = GATE ? d_y[h][u][e] * z[h][u][e] * (gain + gain * rough_tanh(z[h][u][e] * half))
                       : d_y[h][u][e] * gain;
          sum += d_out * v[h][u][e];
        }
        d_skip += sum * of_rank(stage->mimo_v, r * OCTETS, h);
      }
      d_skip = SKIP ? lane_sum<1, 16>(d_skip) : 0;
      if (lane == 0) x.d_weights[unit * SHARES + SKIPS + warp] = d_skip;
    }
    store_tile<true>(shared.values[SIDE], spread, warp, lane);
  }

  // The key side masks Q·Kᵀ and its gradient for both sides. D joins the diagonal, and so needs no other work.
  DEVICE void mix(float skip) const {
    Accumulator scores, d_mixing, masked;
    mma_begin();
    mma<N / 16>(scores, Along(shared.rotated[QUERIES]), Along(shared.rotated[KEYS]), false);
    mma<4>(d_mixing, Along(shared.values[QUERIES]), Along(shared.values[KEYS]), false);
    mma_commit();
    const Factors& factors = stage->factors;
    const Mask mask(factors.decay, factors.own, factors.later, warp, lane);
    mma_wait(scores), pin(d_mixing);
    mask.apply(masked, scores);
    if (SKIP) EACH(j, 8) EACH(e, 2) masked[4 * j + 2 * (j % 2) + e] += j / 2 == warp && pair + e == lane / 4 ? skip : 0;
    store_tile<false>(shared.mixing, masked, warp, lane);
    mask.apply(masked, d_mixing);
    store_tile<false>(shared.d_scores, masked, warp, lane);
    async_fence();
    pingpong_arrive(MIXED);
    asm volatile("bar.sync %0, 128;" ::"n"(KEY_SIDE) : "memory");

    float columns[OCTETS][2] = {};
    EACH(h, 2) {
      const int row = 16 * warp + 8 * h + lane / 4;
      float sum = 0;
      EACH(u, OCTETS) EACH(e, 2) {
        float d_weight = 0;
        EACH(r, R) d_weight += scores[4 * (r * OCTETS + u) + 2 * h + e] * d_mixing[4 * (r * OCTETS + u) + 2 * h + e];
        if (8 * u + pair + e == row % C) shared.diagonal[row] = d_weight;
        d_weight *= mask.fading[h][u][e];
        columns[u][e] += d_weight;
        sum += d_weight * of_token(factors.later, u, e);
      }
      shared.row_sums[row] = lane_sum<1, 2>(sum);
    }
    store_token_sums(shared.column_sums[warp], columns);
  }

  // What passes through the whole chunk: the gradients of its total decay and, for each pair, of its total angle.
  // They are the diagonals of small products of the state and its gradient.
  DEVICE void through_chunk(int member) const {
    float kept[2][4] = {}, ahead[2][4] = {}, behind[2][4] = {};
    EACH(k, 4) {
      u32 even[4], odd[4], d_even[4], d_odd[4];
      load_fragments(even, odd, shared.states[member % 2][QUERIES], k);
      load_fragments(d_even, d_odd, shared.states[member % 2][KEYS], k);
      EACH(h, 2) {
        warp_mma(kept[h], even, d_even[h], d_even[2 + h]), warp_mma(ahead[h], even, d_odd[h], d_odd[2 + h]);
        warp_mma(behind[h], odd, d_even[h], d_even[2 + h]), warp_mma(kept[h], odd, d_odd[h], d_odd[2 + h]);
      }
    }
    const float fading = stage->factors.read[C - 1];
    const auto own = [&](const float (&acc)[2][4], int h) {
      return lane % 4 != lane / 8 ? 0 : fading * (lane / 4 % 2 ? acc[h][2 * h + 1] : acc[h][2 * h]);
    };
    shared.turned[thread] = {own(ahead, 0) - own(behind, 0), own(ahead, 1) - own(behind, 1)};
    const float d_decay = lane_sum<1, 16>(own(kept, 0) + own(kept, 1));
    if (lane < C) x.from_keys[(unit * 4 + warp) * 2 * C + lane] = d_decay;
  }

  // (even, odd) (+)= tilesᵀ · right.
  template <class Right>
  DEVICE void over_channels(Accumulator (&d)[2], Byte* tiles, Right right, bool accumulate) const {
    Fragments even, odd;
    EACH(k, 4) load_fragments(even[k], odd[k], tiles, k);
    pin(even), pin(odd);
    if (accumulate) pin(d[0]), pin(d[1]);
    mma_begin();
    mma(d[0], even, right, accumulate), mma(d[1], odd, right, accumulate);
    mma_commit();
    mma_wait(d[0]), pin(d[1]);
  }

  // The gradient of an angle that would turn the thread's pairs. The rounded ones make opposite terms cancel exactly.
  template <class Add> DEVICE void cross(const Accumulator (&d)[2], Add sum_for) const {
    EACH(j, 8) EACH(e, 2) {
      const Vector<u32, 2> own = channels(shared.rotated[SIDE], j, e);
      EACH(h, 2) {
        float& sum = sum_for(h, j % OCTETS, e);
        sum += unpack(own.at[h], 0) * d[1][4 * j + 2 * h + e];
        sum -= unpack(own.at[h], 1) * d[0][4 * j + 2 * h + e];
      }
    }
  }

  DEVICE void add_operand_gradient(const Accumulator (&d)[2]) {
    EACH(h, 2) EACH(u, OCTETS) EACH(e, 2) d_theta[h][u][e] = 0;
    cross(d, [&](int h, int u, int e) -> float& { return d_theta[h][u][e]; });
    if (SIDE == QUERIES)
      EACH(u, OCTETS)
        shared.d_theta[u][thread] = {d_theta[0][u][0], d_theta[0][u][1], d_theta[1][u][0], d_theta[1][u][1]};
    float d_bias[4 * R];
    EACH(j, 8) EACH(h, 2) EACH(e, 2) {
      const int i = 4 * j + 2 * h + e;
      const float c = cos[h][j % OCTETS][e], s = sin[h][j % OCTETS][e];
      const float back[2] = {d[0][i] * c + d[1][i] * s, d[1][i] * c - d[0][i] * s};
      EACH(odd, 2) {
        float& sum = d_bias[j / OCTETS * 4 + 2 * h + odd];
        d_raw[odd][i] += back[odd];
        sum = j % OCTETS || e ? sum + back[odd] : back[odd];
      }
    }
    store_quad_sums(x.d_weights + unit * SHARES + BIASES + SIDE * 128 * R, d_bias, thread);
  }

  // The outputs again, for the gradients of z, mimo_z and mimo_o; or the gradient of the values, for v's and mimo_v's.
  DEVICE void over_columns(int member) const {
    Accumulator sum, tanh;
    mma_begin();
    mma<N / 16>(sum, Along(shared.states[member % 2][SIDE]), Along(shared.rotated[SIDE]), false);
    mma_commit();
    constexpr bool GATED = GATE && SIDE == QUERIES;
    ByToken own, z, d_token = {};
    float weight[2][R], half[2][R], through[OCTETS][2] = {}, d_weight[2 * R] = {}, d_gate[2 * R] = {};
    load_tokens(own, SIDE == KEYS ? stage->v : stage->d_y, warp, lane);
    if (GATED) load_tokens(z, stage->z, warp, lane);
    EACH(h, 2) EACH(r, R) {
      weight[h][r] = of_rank(SIDE == KEYS ? stage->mimo_v : stage->mimo_o, r * OCTETS, h);
      half[h][r] = GATED ? of_rank(stage->mimo_z, r * OCTETS, h) / 2 : 1;
    }
    if (GATED) {
      EACH(j, 8) EACH(h, 2) EACH(e, 2) tanh[4 * j + 2 * h + e] = rough_tanh(z[h][j % OCTETS][e] * half[h][j / OCTETS]);
      pin(tanh);
    }
    mma_wait(sum);
    EACH(u, OCTETS) EACH(e, 2) EACH(h, 2) {
      float total = 0;
      EACH(r, R) {
        const int i = 4 * (r * OCTETS + u) + 2 * h + e;
        const float gain = weight[h][r] * half[h][r];
        total += sum[i] * (GATED ? gain + gain * tanh[i] : gain);
      }
      through[u][e] += total * (GATED ? own[h][u][e] * z[h][u][e] : own[h][u][e]);
    }
    scale_by_state(sum), pin(sum);
    if (SIDE == QUERIES) pingpong_wait(MIXED);
    mma_begin();
    mma<4>(sum, Down(shared.values[1 - SIDE]), Operand<SIDE == KEYS>(shared.mixing), true);
    mma_commit();
    store_token_sums(shared.through_state[SIDE][warp], through);
    mma_wait(sum);

    EACH(j, 8) EACH(h, 2) EACH(e, 2) {
      const int i = 4 * j + 2 * h + e, r = j / OCTETS, u = j % OCTETS;
      if (GATED) {  // with g half the gate's input, silu is g · (1 + tanh g)
        const float opened = sum[i] + sum[i] * tanh[i], g = z[h][u][e] * half[h][r], scale = own[h][u][e] * z[h][u][e];
        const float slope = opened + opened * (g - g * tanh[i]);
        d_weight[h * R + r] += opened * scale, d_gate[h * R + r] += slope * scale;
        d_token[h][u][e] += slope * (weight[h][r] * half[h][r]);
      } else {
        d_weight[h * R + r] += sum[i] * own[h][u][e];
        d_token[h][u][e] += sum[i] * weight[h][r];
      }
    }
    if (GATED) EACH(h, 2) {
      EACH(r, R) d_weight[h * R + r] *= half[h][r], d_gate[h * R + r] *= weight[h][r] / 2;
      EACH(u, OCTETS) EACH(e, 2) d_token[h][u][e] *= own[h][u][e];
    }
    store_quad_sums(x.d_weights + unit * SHARES + (SIDE == KEYS ? MIMO_V : MIMO_O), d_weight, thread);
    if (SIDE == QUERIES) store_quad_sums(x.d_weights + unit * SHARES + MIMO_Z, d_gate, thread);
    if (SIDE == KEYS) store_tokens(x.d_v, stage->v, d_token);
    if (GATED) store_tokens(x.d_z, stage->z, d_token);
  }

  // One warp, with a token in each lane. A token's adt scales what passes from before it to it or beyond.
  DEVICE void finish_factors() const {
    const Factors& factors = stage->factors;
    const int t = lane % C;
    float rows = 0, d_own = 0, columns = 0, read = 0, written = 0;
    EACH(r, R) rows += shared.row_sums[r * C + t], d_own += shared.diagonal[r * C + t];
    EACH(w, 4)
      columns += shared.column_sums[w][t], read += shared.through_state[QUERIES][w][t],
          written += shared.through_state[KEYS][w][t];
    written *= fast_exp2(factors.decay[C - 1] - factors.decay[t]);
    float within = rows - columns * factors.later[t], earlier = written * factors.later[t];
    read *= factors.read[t];
    UNROLL for (int apart = 1; apart < C; apart *= 2) {
      const float next_within = __shfl_down_sync(~0u, within, apart, C);
      const float next_read = __shfl_down_sync(~0u, read, apart, C);
      const float below = __shfl_up_sync(~0u, earlier, apart, C);
      if (t + apart < C) within += next_within, read += next_read;
      if (t >= apart) earlier += below;
    }
    earlier = __shfl_up_sync(~0u, earlier, 1, C);
    float* const shares = x.from_values + unit * 3 * C + t;
    if (lane < C) shares[0] = t ? within + earlier + read : read, shares[C] = d_own, shares[2 * C] = columns + written;
  }

  struct Rates {
    Float2 raw[OCTETS][2] = {}, d_total = {};
    float dt[OCTETS][2] = {};
  };
  DEVICE i64 angle_place(int token) const {
    return ((i64)first * H + head) * A + (token * H * A + 16 * warp + lane / 4 * 2);
  }
  DEVICE bool rotates(int token) const { return token < count && (A == 64 || 16 * warp + lane / 4 * 2 < A); }
  DEVICE Rates load_rates(i64 row, i64 sequence) const {
    Rates rates;
    EACH(u, OCTETS) EACH(e, 2) if (const int token = 8 * u + pair + e; rotates(token))
          rates.raw[u][e] = at<Float2>(x.angles + angle_place(token)),
          rates.dt[u][e] = x.dt[row + (i64)head * x.tokens + token];
    if (x.d_total_angle && left == 0 && rotates(0))
      rates.d_total = at<Float2>(x.d_total_angle + (sequence * H + head) * A + 16 * warp + lane / 4 * 2);
    return rates;
  }

  // A token's angle turns it and all later ones. Turning those beyond the chunk is turning the state after the chunk
  // the other way, so the sum ends at the chunk's border.
  DEVICE void finish_angles(const Rates& rates, const float (&turned)[2]) {
    float d_dt[OCTETS][2] = {};
    Float2 d_angles[OCTETS][2];
    EACH(h, 2) {
      float beyond = rates.d_total.at[h] - lane_sum<1, 2>(turned[h] + shared.turned[thread].at[h]);
      UNROLL for (int u = OCTETS - 1; u >= 0; --u) {
        const Float4 other = shared.d_theta[u][thread];
        const float own = d_theta[h][u][0] + other.at[2 * h];
        float sum = own + d_theta[h][u][1] + other.at[2 * h + 1];
        UNROLL for (int apart = 1; apart < 4; apart *= 2) {
          const float above = __shfl_down_sync(~0u, sum, apart, 4);
          if (lane % 4 + apart < 4) sum += above;
        }
        EACH(e, 2) {
          const float d_step = PI * (e ? sum + beyond - own : sum + beyond);
          const float rate = 2 * half_tanh(rates.raw[u][e].at[h]);
          d_angles[u][e].at[h] = d_step * rates.dt[u][e] * (1 - rate * rate);
          d_dt[u][e] += d_step * rate;
        }
        if (u) beyond += __shfl_sync(~0u, sum, 0, 4);
      }
    }
    EACH(u, OCTETS) EACH(e, 2) if (const int token = 8 * u + pair + e; rotates(token)) {
      Float2& target = at<Float2>(x.d_angles + angle_place(token));
      if (left) EACH(h, 2) d_angles[u][e].at[h] += target.at[h];
      target = d_angles[u][e];
    }
    store_token_sums(x.from_keys + (unit * 4 + warp) * 2 * C + C, d_dt);
  }

  DEVICE void run() {
    const i64 base = ((i64)(count ? first : 0) * R * G + group) * N;
    const i64 sequence = x.chunks[4 * (i64)chunk + 2], row = (i64)(first / x.tokens) * H * x.tokens + first % x.tokens;
    EACH(side, 2) EACH(r, R)
        copy<C, 16>(shared.raw[side] + r * C * 128, Swizzled{}, x.operand[side] + base + r * G * N, 2 * R * G * N,
                    count, N / 8, 128 * SIDE + thread);
    fetch(0);
    asm volatile("cp.async.wait_all;" ::: "memory");
    meet();

    for (int member = 0; member < MEMBERS; ++member) {
      head = group * (H / G) + member / SLICES, left = member % SLICES * 64;
      unit = ((i64)blockIdx.x * MEMBERS + member), stage = &shared.stages[member % 2];
      const float skip = SKIP && SIDE == KEYS ? x.skip[head].get() : 0;
      rotate();
      spread_values();
      async_fence();
      meet();

      if (SIDE == KEYS) mix(skip);
      if (member + 1 < MEMBERS) fetch(member + 1);
      barrier_wait(shared_address(&shared.full[member % 2]), member / 2 % 2);
      if (SIDE == QUERIES) through_chunk(member);
      over_columns(member);
      Accumulator d[2];
      over_channels(d, shared.states[member % 2][SIDE], Along(shared.values[SIDE]), false);
      scale_by_state(d[0]), scale_by_state(d[1]);
      float turned[2][2] = {};
      if (SIDE == KEYS) cross(d, [&](int h, int, int e) -> float& { return turned[h][e]; });
      over_channels(d, shared.rotated[1 - SIDE], Operand<SIDE == KEYS>(shared.d_scores), true);
      const Rates rates = SIDE == KEYS ? load_rates(row, sequence) : Rates{};
      add_operand_gradient(d);
      asm volatile("cp.async.wait_all;" ::: "memory");
      meet();

      if (SIDE == KEYS) finish_angles(rates, {turned[0][0] + turned[0][1], turned[1][0] + turned[1][1]});
      else if (warp == 3) finish_factors();
    }

    const int channel = 32 * warp + lane / 4 * 4;
    EACH(j, 8) EACH(e, 2) if (const int token = j % OCTETS * 8 + pair + e, i = 4 * j + e; token < count && channel < N)
      at<Vector<u32, 2>>(x.d_operand[SIDE] + base + ((token * R + j / OCTETS) * G * N + channel)) = {
          pack(d_raw[0][i], d_raw[1][i]), pack(d_raw[0][i + 2], d_raw[1][i + 2])};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mamba3_backward(const __grid_constant__ TensorMap states, const __grid_constant__ TensorMap d_states,
                    const __grid_constant__ Problem x) {
  extern __shared__ __align__(1024) Byte memory[];
  Shared& shared = at<Shared>(memory);
  if (threadIdx.x == 0) {
    EACH(i, 2) barrier_init(shared_address(&shared.full[i]), 1);
    barrier_init_fence();
  }
  __syncthreads();
  const int warp = warp_number();
  if (warp < 4) Side<QUERIES>{shared, x, states, d_states, warp}.run();
  else Side<KEYS>{shared, x, states, d_states, warp - 4}.run();
}
