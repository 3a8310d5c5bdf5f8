// Measures the machine's limits on N threads: memory read bandwidth, and the multiply-add rates of four types.
// Usage: probe N. Prints JSON. Each figure is the best of several tries, since disturbances only lower it.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int ints __attribute__((vector_size(VECTOR_BYTES)));

// The fastest instruction that adds products of bytes to 32-bit sums.
#if defined(__AVX512VNNI__)
#include <immintrin.h>
#define DOT(sum, a, b) (ints) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))
#elif defined(__AVX2__) && VECTOR_BYTES == 32
#include <immintrin.h>
#define DOT(sum, a, b) (sum) + (ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)(a), (__m256i)(b)), (__m256i)(b))
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define DOT(sum, a, b) (ints) vdotq_s32((int32x4_t)(sum), (int8x16_t)(a), (int8x16_t)(b))
#endif

// The same for pairs of 16-bit integers.
#if defined(__AVX512VNNI__)
#define DOT_INT16(sum, a, b) (ints) _mm512_dpwssd_epi32((__m512i)(sum), (__m512i)(a), (__m512i)(b))
#elif defined(__AVX2__) && VECTOR_BYTES == 32
#define DOT_INT16(sum, a, b) (sum) + (ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#endif

// The same for pairs of bf16 and fp32 sums.
#if defined(__AVX512BF16__)
#include <immintrin.h>
#define DOT_BF16(sum, a, b) (floats) _mm512_dpbf16_ps((__m512)(sum), (__m512bh)(a), (__m512bh)(b))
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include <arm_neon.h>
#define DOT_BF16(sum, a, b) (floats) vbfdotq_f32((float32x4_t)(sum), (bfloat16x8_t)(a), (bfloat16x8_t)(b))
#endif

#if defined(__x86_64__)
#define OPAQUE(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define OPAQUE(vector) __asm__ volatile("" : "+w"(vector))
#else
#define OPAQUE(vector) __asm__ volatile("" : "+m"(vector))
#endif
#define UNROLL _Pragma("GCC unroll 16")

// Enough independent sums to hide the latency of two to four multiply-add units.
enum { SUMS = 12, LOOPS = 30000000, TRIES = 8, MAX_THREADS = 1024 };
// Far more than any last-level cache.
static const size_t BUFFER_BYTES = (size_t)1 << 30;

static char *buffer;
static size_t share_bytes, streams;

// One stream does not keep enough loads in flight to fill the bus, so several are read side by side.
static void *read_memory(void *thread) {
    const ints *share = (const ints *)(buffer + (size_t)thread * share_bytes);
    size_t length = share_bytes / sizeof(ints) / streams;
    ints sum = {0};
    for (size_t i = 0; i < length; i++)
        for (size_t stream = 0; stream < streams; stream++) sum ^= share[stream * length + i];
    OPAQUE(sum);
    return NULL;
}

#define MULTIPLY(name, type, multiply_add) \
    static void *name(void *thread) { \
        type sums[SUMS] = {0}, a = {1}, b = {1}; \
        for (int loop = 0; loop < LOOPS; loop++) UNROLL for (int i = 0; i < SUMS; i++) { \
            OPAQUE(a); \
            sums[i] = multiply_add(sums[i], a, b); \
        } \
        UNROLL for (int i = 0; i < SUMS; i++) OPAQUE(sums[i]); \
        return thread; \
    }

#define FMA(sum, a, b) (sum) + (a) * (b)
MULTIPLY(multiply_floats, floats, FMA)
#ifdef DOT_BF16
MULTIPLY(multiply_bf16, floats, DOT_BF16)
#endif
#ifdef DOT_INT16
MULTIPLY(multiply_int16, ints, DOT_INT16)
#endif
#ifdef DOT
MULTIPLY(multiply_bytes, ints, DOT)
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Left alone, the kernel may keep two such short threads on one CPU, which halves the rate.
static pthread_t start_on_own_cpu(void *(*work)(void *), size_t thread) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (size_t cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == thread) CPU_SET(cpu, &own);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof own, &own);
    pthread_t id;
    if (pthread_create(&id, &attributes, work, (void *)thread)) exit(1);
    pthread_attr_destroy(&attributes);
    return id;
}

static double best_rate(void *(*work)(void *), size_t threads, double units_per_thread) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        pthread_t ids[MAX_THREADS];
        double start = now();
        for (size_t i = 0; i < threads; i++) ids[i] = start_on_own_cpu(work, i);
        for (size_t i = 0; i < threads; i++) pthread_join(ids[i], NULL);
        double rate = threads * units_per_thread / (now() - start);
        if (rate > best) best = rate;
    }
    return best;
}

int main(int argc, char **argv) {
    size_t threads = argc == 2 ? strtoul(argv[1], NULL, 10) : 0;
    if (threads < 1 || threads > MAX_THREADS || !(buffer = aligned_alloc(4096, BUFFER_BYTES))) return 1;
    memset(buffer, 1, BUFFER_BYTES);
    share_bytes = BUFFER_BYTES / threads / 4096 * 4096;
    double bandwidth = 0;
    // Odd counts keep the streams from falling on the same cache sets.
    for (streams = 1; streams <= 15; streams = 2 * streams + 1) {
        double rate = best_rate(read_memory, threads, share_bytes);
        if (rate > bandwidth) bandwidth = rate;
    }
    double operations = 2.0 * LOOPS * SUMS * VECTOR_BYTES;
    // A type without an instruction of its own is widened, and runs at the rate of fp32.
    double fp32 = best_rate(multiply_floats, threads, operations / sizeof(float));
    double bf16 = fp32, int16 = fp32, int8 = fp32;
#ifdef DOT_BF16
    bf16 = best_rate(multiply_bf16, threads, operations / 2);
#endif
#ifdef DOT_INT16
    int16 = best_rate(multiply_int16, threads, operations / 2);
#endif
#ifdef DOT
    int8 = best_rate(multiply_bytes, threads, operations);
#endif
    printf("{\"bytes_per_s\": %.0f, \"fp32_ops_per_s\": %.0f, \"bf16_ops_per_s\": %.0f, ", bandwidth, fp32, bf16);
    printf("\"int16_ops_per_s\": %.0f, \"int8_ops_per_s\": %.0f}\n", int16, int8);
    return 0;
}
