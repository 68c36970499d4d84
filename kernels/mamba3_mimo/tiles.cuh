// What the forward and the backward share. A chunk is C tokens, and a tile's 64 rows are r · C + token.
//
// In shared memory a tile's row is 128 bytes, with TMA's swizzle. In registers, a thread's acc[4j + 2h + e] is row
// 16 · warp + lane / 4 + 8h and column 8j + 2 · (lane % 4) + e. Most results have the chunk's rows as their columns, so
// that a thread holds every rank of its tokens: column group j is rank j / OCTETS of the tokens from 8 · (j % OCTETS).
#pragma once
#include "elements.cuh"

#define UNROLL _Pragma("unroll")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); ++i)

constexpr int C = 64 / R, OCTETS = C / 8, SLICES = (P + 63) / 64, TILE = 64 * 128;
using Byte = unsigned char;
using Float2 = Vector<float, 2>;
using Float4 = Vector<float, 4>;
using Accumulator = float[32];
using ByToken = float[2][OCTETS][2];  // [h][octet][e]
using Fragments = u32[4][4];  // a left operand in registers: [k / 16][2 · (k / 8 % 2) + h]

template <class T> DEVICE T& at(void* address) { return *reinterpret_cast<T*>(address); }
template <class T> DEVICE const T& at(const void* address) { return *reinterpret_cast<const T*>(address); }

// Where a row's piece of 16 bytes lies.
DEVICE int swizzled(int row, int piece) { return row * 128 + ((piece ^ row) & 7) * 16; }

DEVICE u32 pack(float low, float high) {
  u32 both;
  asm("cvt.rn." TEXT(DATA) "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
constexpr DEVICE bool is_bf16(bf16) { return true; }
constexpr DEVICE bool is_bf16(f16) { return false; }
DEVICE float widen(u32 both, int e, bf16) { return __uint_as_float(e ? both & 0xFFFF0000 : both << 16); }
DEVICE float widen(u32 both, int e, f16) { return f16{(unsigned short)(both >> 16 * e)}.get(); }
DEVICE float unpack(u32 both, int e) { return widen(both, e, DATA{}); }

// A pair of channels, with its bias and then turned.
DEVICE u32 rotated(u32 both, float even_bias, float odd_bias, float cos, float sin) {
  const float even = unpack(both, 0) + even_bias, odd = unpack(both, 1) + odd_bias;
  return pack(even * cos - odd * sin, even * sin + odd * cos);
}

DEVICE void pack_all(Fragments& packed, const Accumulator& x) {
  EACH(i, 16) packed[i / 4][i % 4] = pack(x[2 * i], x[2 * i + 1]);
}

#define APPROXIMATE(name, instruction) \
  DEVICE float name(float x) { asm(instruction ".f32 %0, %0;" : "+f"(x)); return x; }
APPROXIMATE(fast_exp2, "ex2.approx.ftz")
APPROXIMATE(fast_reciprocal, "rcp.approx.ftz")
APPROXIMATE(fast_cos, "cos.approx.ftz")  // within ±π, these two are good to 2^-21
APPROXIMATE(fast_sin, "sin.approx.ftz")
APPROXIMATE(rough_tanh, "tanh.approx")  // good to 2^-11: enough for a gate, but not for angles, whose errors add up

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-LOG2E * x)); }
DEVICE float half_tanh(float x) { return sigmoid(2 * x) - 0.5f; }

DEVICE void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same in all lanes, in a way that the compiler knows of.
DEVICE int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

DEVICE bool is_first_lane() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// Sums over the lanes that differ in the bits from FIRST up to LAST.
template <int FIRST, int LAST> DEVICE float lane_sum(float x) {
  UNROLL for (int apart = FIRST; apart <= LAST; apart *= 2) x += __shfl_xor_sync(~0u, x, apart);
  return x;
}

// Zeroes the rows of the tokens from `count` on, in tiles that follow each other. TMA has brought them from the next
// sequence, where they need not be finite. For a block of one warpgroup.
DEVICE void clear_tokens(Byte* tiles, int bytes, int count) {
  _Pragma("unroll 1") for (int piece = threadIdx.x; piece < bytes / 16; piece += 128)
    if (piece / 8 % C >= count) at<Float4>(tiles + 16 * piece) = {};
  __syncthreads();
}

// A tile of tokens by columns of v, for a result whose row h is column 16 · warp + 8h + lane / 4.
DEVICE u32 token_rows(const Byte* tile, int u, int warp, int lane) {
  return shared_address(tile) + u * 1024 + swizzled(lane % 8, 2 * warp + lane / 8 % 2);
}
DEVICE void load_tokens(ByToken& values, const Byte* tile, int warp, int lane) {
  EACH(u, OCTETS) {
    u32 both[2];
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(both[0]), "=r"(both[1]) : "r"(token_rows(tile, u, warp, lane)) : "memory");
    EACH(h, 2) EACH(e, 2) values[h][u][e] = unpack(both[h], e);
  }
}

// A result's rows become the tile's rows, or with TRANSPOSED its columns do.
template <bool TRANSPOSED> DEVICE void store_tile(Byte* tile, const Accumulator& x, int warp, int lane) {
  Fragments packed;
  pack_all(packed, x);
  EACH(k, 4) {
    const u32(&r)[4] = packed[k];
    if (TRANSPOSED) {
      const u32 address = shared_address(tile) + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2) + k * 2048;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
    } else {
      const u32 address = shared_address(tile) + swizzled(16 * warp + lane % 16, 2 * k + lane / 16);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
    }
  }
}

// Tiles as an operand. A product sums along their rows of 128 bytes, on into the next tile, or else DOWN one tile.
template <bool DOWN> struct Operand {
  u64 first;
  DEVICE explicit Operand(const Byte* tile) : first(operand(shared_address(tile))) {}
  DEVICE u64 step(int k) const { return first + ((DOWN ? k * 2048 : k / 4 * TILE + k % 4 * 32) >> 4); }
};
using Along = Operand<false>;
using Down = Operand<true>;

#define MMA_64x64 \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." TEXT(DATA) "." TEXT(DATA) " {" TEN() TEN(1) TEN(2) "%30,%31}, "

#define NEW_4(a, i) "=f"(a[i]), "=f"(a[i + 1]), "=f"(a[i + 2]), "=f"(a[i + 3])
#define NEW_16(a, i) NEW_4(a, i), NEW_4(a, i + 4), NEW_4(a, i + 8), NEW_4(a, i + 12)
// A new accumulator must not be an input too, or ptxas waits for the product at once.
#define MMA_STEP(keep, operands, ...)                                                                           \
  if (keep) asm volatile("{ .reg .pred p; setp.eq.b32 p, 0, 0;" MMA_64x64 operands "; }"                        \
                         : ACC_16(acc, 0), ACC_16(acc, 16) : __VA_ARGS__);                                      \
  else asm volatile("{ .reg .pred p; setp.ne.b32 p, 0, 0;" MMA_64x64 operands "; }"                             \
                    : NEW_16(acc, 0), NEW_16(acc, 16) : __VA_ARGS__)

// acc (+)= a · bᵀ, in STEPS of 16 along the summed axis.
template <int STEPS, bool LEFT, bool RIGHT>
DEVICE void mma(Accumulator& acc, Operand<LEFT> a, Operand<RIGHT> b, bool accumulate) {
  EACH(k, STEPS) {
    MMA_STEP(accumulate || k, "%32, %33, p, 1, 1, %34, %35", "l"(a.step(k)), "l"(b.step(k)), "n"((int)LEFT),
             "n"((int)RIGHT));
  }
}

template <int STEPS = 4, bool RIGHT>
DEVICE void mma(Accumulator& acc, const Fragments& a, Operand<RIGHT> b, bool accumulate) {
  EACH(k, STEPS) {
    MMA_STEP(accumulate || k, "{%32, %33, %34, %35}, %36, p, 1, 1, %37",
             "r"(a[k][0]), "r"(a[k][1]), "r"(a[k][2]), "r"(a[k][3]), "l"(b.step(k)), "n"((int)RIGHT));
  }
}

// These keep the compiler from moving work on a product's registers past its start or its end.
DEVICE void pin(Accumulator& acc) { EACH(i, 32) asm volatile("" : "+f"(acc[i])::"memory"); }
DEVICE void pin(Fragments& a) { EACH(i, 16) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory"); }

// A thread's part of the [C, C] weights of one token in another's output, for a result whose rows are the chunk's too.
struct Mask {
  ByToken fading, weight;  // fading is zero unless the column is earlier

  DEVICE Mask(const float* decay, const float* own, const float* later, int warp, int lane) {
    EACH(h, 2) {
      const int i = (16 * warp + 8 * h + lane / 4) % C;
      EACH(u, OCTETS) EACH(e, 2) {
        const int j = 8 * u + lane % 4 * 2;
        const float gap = decay[i] - at<Float2>(decay + j).at[e], diagonal = own[i];
        fading[h][u][e] = fast_exp2(j + e < i ? gap : -1000);
        const float faded = fading[h][u][e] * at<Float2>(later + j).at[e];
        weight[h][u][e] = j + e == i ? diagonal : faded;
      }
    }
  }

  DEVICE void apply(Accumulator& masked, const Accumulator& x) const {
    EACH(j, 8) EACH(h, 2) EACH(e, 2) masked[4 * j + 2 * h + e] = x[4 * j + 2 * h + e] * weight[h][j % OCTETS][e];
  }
};
