// Asynchronous matrix products by a warpgroup: d (64 x N) = a (64 x 16) b (16 x N), plus d or not.
// The accumulators and register operands of each warp have the layouts of mma.sync's m16n8k16.
#pragma once

#include "cuda/types.h"

namespace fastattn::gpu::hopper {

// Comes before the first product of a batch, after any write to its registers.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last kPending batches. The compiler does not know that `d` changes until
// then, so this also keeps it from moving any use of `d` up.
template <int kPending, int kBlocks>
__device__ __forceinline__ void wait_for(float (&d)[kBlocks][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (int i = 0; i < kBlocks * 4; ++i) asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
}

// clang-format off
#define FASTATTN_NAMES_64 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FASTATTN_NAMES_128 FASTATTN_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43," \
  "%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FASTATTN_NAMES_96 FASTATTN_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FASTATTN_VALUES_96 FASTATTN_VALUES_64, FASTATTN_BLOCKS_4(8)
#define FASTATTN_NAMES_176 FASTATTN_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75," \
  "%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87"
#define FASTATTN_BLOCK(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define FASTATTN_BLOCKS_2(i) FASTATTN_BLOCK(i), FASTATTN_BLOCK(i + 1)
#define FASTATTN_BLOCKS_4(i) FASTATTN_BLOCKS_2(i), FASTATTN_BLOCKS_2(i + 2)
#define FASTATTN_VALUES_64 FASTATTN_BLOCKS_4(0), FASTATTN_BLOCKS_4(4)
#define FASTATTN_VALUES_128 FASTATTN_VALUES_64, FASTATTN_BLOCKS_4(8), FASTATTN_BLOCKS_4(12)
#define FASTATTN_VALUES_176 FASTATTN_VALUES_128, FASTATTN_BLOCKS_4(16), FASTATTN_BLOCKS_2(20)

#define FASTATTN_WGMMA_AS(type, N, adds, operands, ...)                             \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n"                \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" \
               FASTATTN_NAMES_##N "}, " operands "; }" : FASTATTN_VALUES_##N : __VA_ARGS__)
#define FASTATTN_WGMMA(...)                                                       \
  if constexpr (kIsHalf<T>) FASTATTN_WGMMA_AS("f16", __VA_ARGS__); \
  else FASTATTN_WGMMA_AS("bf16", __VA_ARGS__)

// Both operands by descriptor. The last arguments name the operands that follow the accumulators.
#define FASTATTN_FROM_SHARED(N, adds, a_and_b, transposes)                                        \
  template <class T, bool kTransposeA, bool kTransposeB>                                          \
  __device__ __forceinline__ void wgmma(float (&d)[N / 8][4], uint64_t a, uint64_t b, bool add) { \
    FASTATTN_WGMMA(N, adds, a_and_b ", adds, 1, 1, " transposes,                                  \
                   "r"(int(add)), "l"(a), "l"(b), "n"(int(kTransposeA)), "n"(int(kTransposeB)));  \
  }
// Operand a in registers.
#define FASTATTN_FROM_REGISTERS(N, adds, a_and_b, transposes)                                     \
  template <class T, bool kTransposeB>                                                            \
  __device__ __forceinline__ void wgmma(float (&d)[N / 8][4], const uint32_t (&a)[4], uint64_t b, \
                                        bool add) {                                               \
    FASTATTN_WGMMA(N, adds, a_and_b ", adds, 1, 1, " transposes, "r"(int(add)),                   \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kTransposeB)));    \
  }

FASTATTN_FROM_SHARED(64, "%32", "%33, %34", "%35, %36")
FASTATTN_FROM_SHARED(96, "%48", "%49, %50", "%51, %52")
FASTATTN_FROM_SHARED(128, "%64", "%65, %66", "%67, %68")
FASTATTN_FROM_SHARED(176, "%88", "%89, %90", "%91, %92")
FASTATTN_FROM_REGISTERS(64, "%32", "{%33, %34, %35, %36}, %37", "%38")
FASTATTN_FROM_REGISTERS(128, "%64", "{%65, %66, %67, %68}, %69", "%70")
// clang-format on

}  // namespace fastattn::gpu::hopper
