// What the formulas in operations.py may call. All of it vectorises, and passes a NaN on as torch does.

#if defined(__x86_64__) && defined(__gnu_linux__)
#define IN_GLIBC _Pragma("omp declare simd notinbranch") extern "C"
#else
#define IN_GLIBC extern "C"
#endif
IN_GLIBC float expf(float) noexcept;
IN_GLIBC float logf(float) noexcept;
IN_GLIBC float sinf(float) noexcept;
IN_GLIBC float cosf(float) noexcept;

#define INLINE static inline __attribute__((always_inline))
#define GENERIC template <class A, class B> INLINE auto

GENERIC lower(A a, B b) { return (a < b) | (a != a) ? a : b; }
GENERIC higher(A a, B b) { return (a > b) | (a != a) ? a : b; }
GENERIC mix(A a, A b, B weight) { return weight < 0.5f ? a + weight * (b - a) : b - (b - a) * (1 - weight); }
INLINE float root(float x) { return __builtin_sqrtf(x); }
INLINE float logistic(float x) { return 1 / (1 + expf(-x)); }
INLINE float huber(float x, float limit) { return x * x < limit * limit ? x * x / 2 : limit * (higher(x, -x) - limit / 2); }
INLINE float infinity() { return __builtin_inff(); }

// Near zero these three would lose their digits in a subtraction, so a series takes over.
INLINE float exp_minus_1(float x) {
    float near = x + x * x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f)))));
    float far = expf(x) - 1;
    return x * x < 0.04f ? near : far;
}

INLINE float log_1_plus(float x) {
    float z = x / (2 + x), s = z * z;
    float near = 2 * z * (1 + s * (1 / 3.f + s * (1 / 5.f + s * (1 / 7.f)))), far = logf(1 + x);
    return x * x < 0.04f ? near : far;
}

INLINE float tan_h(float x) {
    float s = x * x, far = 1 - 2 / (expf(2 * lower(__builtin_fabsf(x), 10.f)) + 1);
    float near = x + x * s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f))));
    return s < 0.07f ? near : __builtin_copysignf(far, x);
}
