// SIMD vectors of the target's width, built on the GCC and Clang vector extensions.
// Only microkernel_table.cc may include this directory. Everything in it has internal linkage, so
// that the linker cannot merge functions compiled for different instruction sets.
#ifndef TF_NLM_CPU_MICROKERNELS_SIMD_H_
#define TF_NLM_CPU_MICROKERNELS_SIMD_H_

#include <cstdint>
#include <cstring>

#define TF_NLM_INLINE inline __attribute__((always_inline))
#define TF_NLM_INLINE_LAMBDA __attribute__((always_inline))
#define TF_NLM_UNROLL _Pragma("GCC unroll 16")

namespace tf_nlm::cpu {
namespace {

#if defined(TF_NLM_LANES)  // Lets tests run the AVX-512 layout on a CPU with narrower vectors.
constexpr int kLanes = TF_NLM_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using VecF32 = float __attribute__((vector_size(4 * kLanes)));
using VecI32 = int32_t __attribute__((vector_size(4 * kLanes)));
using VecU32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using VecU16 = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLowest = -__FLT_MAX__;

TF_NLM_INLINE VecF32 Broadcast(float x) { return x - VecF32{}; }

template <typename Vector = VecF32>
TF_NLM_INLINE Vector Load(const void* src) {
  Vector x;
  std::memcpy(&x, src, sizeof x);
  return x;
}

template <typename Vector>
TF_NLM_INLINE void Store(void* dst, Vector x) {
  std::memcpy(dst, &x, sizeof x);
}

// Loads `count` lanes and sets the remaining lanes to `fill_value`.
TF_NLM_INLINE VecF32 LoadPartial(const float* src, int64_t count, float fill_value) {
  VecF32 x = Broadcast(fill_value);
  std::memcpy(&x, src, count * sizeof(float));
  return x;
}

// Propagates a NaN in `b`, but not one in `a`.
TF_NLM_INLINE VecF32 Max(VecF32 a, VecF32 b) { return a > b ? a : b; }

TF_NLM_INLINE VecF32 Truncate(VecF32 x) {
  return __builtin_convertvector(__builtin_convertvector(x, VecI32), VecF32);
}

TF_NLM_INLINE float HorizontalSum(VecF32 x) {
  using Vec4F32 = float __attribute__((vector_size(16)));
  Vec4F32 quads[kLanes / 4];
  std::memcpy(quads, &x, sizeof x);
  TF_NLM_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  const Vec4F32 pairs = quads[0] + Vec4F32{quads[0][2], quads[0][3], quads[0][2], quads[0][3]};
  return pairs[0] + pairs[1];
}

TF_NLM_INLINE float HorizontalMax(VecF32 x) {
  float max = x[0];
  for (int lane = 1; lane < kLanes; ++lane) max = x[lane] > max ? x[lane] : max;
  return max;
}

// Returns a mask whose bit i is set if x[i] >= threshold.
TF_NLM_INLINE uint32_t GreaterEqualMask(VecF32 x, float threshold) {
  const auto mask = x >= threshold;
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(TF_NLM_LANES)
  return __builtin_ia32_movmskps256((VecF32)mask);
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane] & (1u << lane);
  return bits;
#endif
}

// Computes exp(x) for x <= 0 to about 1 ULP. The result is exactly 0 below -88, exactly 1 at 0, and
// NaN for NaN. The stages form a dependency chain, so kCount vectors are interleaved.
template <int kCount>
TF_NLM_INLINE void ExpInPlace(VecF32 (&x)[kCount]) {
  // Adding 1.5 * 2^23 rounds to an integer n, left in the low bits with the exponent's bias.
  constexpr float kRoundingConstant = 12582912.0f + 127;
  VecF32 rounded[kCount], p[kCount];
  const auto for_each_vector = [](auto stage) TF_NLM_INLINE_LAMBDA {
    TF_NLM_UNROLL
    for (int i = 0; i < kCount; ++i) stage(i);
  };
  for_each_vector([&](int i) { x[i] = Max(Broadcast(-88.0f), x[i]); });
  for_each_vector([&](int i) { rounded[i] = x[i] * 1.44269504f + kRoundingConstant; });
  for_each_vector([&](int i) { p[i] = rounded[i] - kRoundingConstant; });
  // Cody-Waite range reduction: the high part of ln 2 has an exact product with n.
  for_each_vector([&](int i) { x[i] -= p[i] * 0.693359375f; });
  for_each_vector([&](int i) { x[i] += p[i] * 2.12194440e-4f; });
  // Minimax polynomial for exp of the remainder, whose magnitude is at most ln 2 / 2.
  for_each_vector([&](int i) { p[i] = x[i] * 0.00138144669f + 0.00836878051f; });
  constexpr float kCoefficients[] = {0.0416683942f, 0.166665201f, 0.499999934f, 1.0f, 1.0f};
  TF_NLM_UNROLL
  for (const float coefficient : kCoefficients) {
    for_each_vector([&](int i) { p[i] = p[i] * x[i] + coefficient; });
  }
  for_each_vector([&](int i) { x[i] = p[i] * (VecF32)((VecU32)rounded[i] << 23); });
}

TF_NLM_INLINE VecF32 Exp(VecF32 x) {
  VecF32 vectors[] = {x};
  ExpInPlace(vectors);
  return vectors[0];
}

TF_NLM_INLINE VecF32 Sigmoid(VecF32 x) {
  const VecF32 exp = Exp(x > 0 ? -x : x);
  return (x > 0 ? Broadcast(1) : exp) / (1 + exp);
}

TF_NLM_INLINE VecF32 Tanh(VecF32 x) {
  const VecF32 exp = Exp(2 * (x > 0 ? -x : x)), square = x * x;
  // Near 0 the subtraction cancels, while three Taylor terms are accurate to float32 precision.
  const VecF32 series = x + x * square * (square * (2.0f / 15) - 1.0f / 3);
  return square < 0.01f ? series : (x > 0 ? 1 - exp : exp - 1) / (1 + exp);
}

// x times the standard normal CDF, by formula 7.1.26 of Abramowitz and Stegun.
TF_NLM_INLINE VecF32 Gelu(VecF32 x) {
  const VecF32 t = 1 / (1 + 0.3275911f * 0.70710678f * (x > 0 ? x : -x));
  VecF32 series = t * 1.061405429f;
  constexpr float kCoefficients[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  TF_NLM_UNROLL
  for (const float coefficient : kCoefficients) series = (series + coefficient) * t;
  const VecF32 tail = 0.5f * series * Exp(-0.5f * x * x);
  return x * (x > 0 ? 1 - tail : tail);
}

TF_NLM_INLINE VecF32 FromBfloat16(VecU16 x) {
  return (VecF32)(__builtin_convertvector(x, VecU32) << 16);
}

TF_NLM_INLINE VecU16 ToBfloat16(VecF32 x) {
  const VecU32 bits = (VecU32)x;
  const VecU32 nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(x != x ? VecU32{} + 0x7fc0 : nearest_even, VecU16);
}

TF_NLM_INLINE VecF32 FromFloat16(VecU16 x) {
  const VecU32 half = __builtin_convertvector(x, VecU32);
  const VecU32 magnitude = half & 0x7fff;
  VecU32 bits = (magnitude << 13) + ((127 - 15) << 23);
  bits = magnitude >= 0x7c00 ? bits | 0x7f800000 : bits;
  // Converts a subnormal as if it had an implicit leading one, then subtracts that one.
  bits = magnitude < 0x0400 ? (VecU32)((VecF32)(bits + (1 << 23)) - 0x1p-14f) : bits;
  return (VecF32)(bits | (half & 0x8000) << 16);
}

TF_NLM_INLINE VecU16 ToFloat16(VecF32 x) {
  const VecU32 magnitude = (VecU32)x & 0x7fffffff;
  VecU32 half = (magnitude - ((127 - 15) << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // The float32 ULP at 0.5 equals the float16 subnormal spacing, so the addition rounds correctly.
  const VecU32 subnormal = (VecU32)((VecF32)magnitude + 0.5f) - (VecU32)Broadcast(0.5f);
  half = (VecF32)magnitude < 0x1p-14f ? subnormal : half;
  half = (VecF32)magnitude >= 0x1p16f ? VecU32{} + 0x7c00 : half;
  half = x != x ? VecU32{} + 0x7e00 : half;
  return __builtin_convertvector(half | (((VecU32)x >> 16) & 0x8000), VecU16);
}

}  // namespace
}  // namespace tf_nlm::cpu

#endif  // TF_NLM_CPU_MICROKERNELS_SIMD_H_
