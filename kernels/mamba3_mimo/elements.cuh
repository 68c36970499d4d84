// A layer's sizes and dtypes. The macros DATA and WEIGHT name two of the structs, and GATE and SKIP are 0 or 1.
#pragma once
#include "hopper.cuh"

constexpr int H = HEADS, G = GROUPS, R = RANK, N = STATE_DIM, P = VALUE_DIM, A = ANGLES;

struct f32 {
  float bits;
  DEVICE float get() const { return bits; }
  DEVICE void set(float x) { bits = x; }
};
struct bf16 {
  unsigned short bits;
  DEVICE float get() const { return __uint_as_float((u32)bits << 16); }
  DEVICE void set(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};
struct f16 {
  unsigned short bits;
  DEVICE float get() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
  DEVICE void set(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
};

// Numbers that are read or written in one access.
template <class T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Vector { T at[COUNT]; };

constexpr float PI = 3.14159265358979323846f, LOG2E = 1.4426950408889634f;
