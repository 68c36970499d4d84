// Hopper's asynchronous units as plain functions. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(64) TensorMap { u64 opaque[16]; };

#define DEVICE __device__ __forceinline__
#define TEXT_(x) #x
#define TEXT(x) TEXT_(x)

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

// Between initialising barriers and the first copy that signals one.
DEVICE void barrier_init_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Until the phase of that parity is complete. A new barrier lets parity 1 through.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
      ::"r"(barrier), "r"(parity) : "memory");
}

// Two warpgroups take turns through named barriers: one waits on `id` until the other passes it.
DEVICE void pingpong_wait(u32 id) { asm volatile("bar.sync %0, 256;" ::"r"(id) : "memory"); }
DEVICE void pingpong_arrive(u32 id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

// One box of a tensor of rank 4, innermost coordinate first. What lies outside the tensor arrives as zeros.
DEVICE void tma_load(u32 target, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
      ::"r"(target), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(w));
}

template <int COUNT> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// An operand whose rows are 128 bytes along the summed axis, as TMA's 128-byte swizzle lays them out.
DEVICE u64 operand(u32 address) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = (1024ull >> 4) << 32, UNUSED = 1ull << 16;
  return SWIZZLE_128 | EIGHT_ROWS | UNUSED | (address & 0x3FFFF) >> 4;
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

DEVICE void mma_wait_for_all_but_one() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// The empty statements keep the compiler from reading an accumulator before the wait.
template <int N> DEVICE void mma_wait(float (&acc)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

#define ACC_4(a, i) "+f"(a[i]), "+f"(a[i + 1]), "+f"(a[i + 2]), "+f"(a[i + 3])
#define ACC_16(a, i) ACC_4(a, i), ACC_4(a, i + 4), ACC_4(a, i + 8), ACC_4(a, i + 12)
#define ACC_64(a, i) ACC_16(a, i), ACC_16(a, i + 16), ACC_16(a, i + 32), ACC_16(a, i + 48)
#define TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"

// acc (+)= A[64, 32 bytes] · B[256, 32 bytes]ᵀ, for ELEMENT bf16, f16 or e4m3. A thread's acc[4j + 2r + e] is
// row 16·warp + lane/4 + 8r and column 8j + 2·(lane % 4) + e.
DEVICE void mma_64x256(float (&acc)[128], u64 a, u64 b, bool accumulate) {
#if ELEMENT_BYTES == 1
#define MMA_DEPTH "32"
#define MMA_TRANSPOSES ""
#else
#define MMA_DEPTH "16"
#define MMA_TRANSPOSES ", 0, 0"
#endif
  asm volatile(
      "{ .reg .pred keep; setp.ne.b32 keep, %130, 0;"
      "wgmma.mma_async.sync.aligned.m64n256k" MMA_DEPTH ".f32." TEXT(ELEMENT) "." TEXT(ELEMENT) " {"
      TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
      "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, keep, 1, 1" MMA_TRANSPOSES "; }"
      : ACC_64(acc, 0), ACC_64(acc, 64)
      : "l"(a), "l"(b), "r"((int)accumulate));
}
