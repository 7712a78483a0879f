// A stand-in for libcuda. It runs nothing: it refuses the tensor maps and launches that the real
// driver documents as invalid, and shows every other launch to `observer`.
#include <cuda.h>
#include <stdint.h>
#include <string.h>

void (*observer)(const CUlaunchConfig*, void** parameters);
int shared_memory_limit;

// What this driver keeps in the 128 opaque bytes of a tensor map. Triton edits the second word.
typedef struct {
  uint64_t address, reserved, sizes[5], byte_strides[4];
  uint32_t box[5], rank;
} TensorMap;

CUresult cuTensorMapEncodeTiled(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  const uint32_t row_bytes = box[0] * 2;
  int valid = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  valid &= (uintptr_t)out % 64 == 0 && (uintptr_t)address % 16 == 0 && rank >= 1 && rank <= 5;
  valid &= row_bytes % 16 == 0 && (!swizzle || row_bytes <= 16u << swizzle);
  valid &= fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;  // the kernels count on zeros
  TensorMap map = {.address = (uintptr_t)address, .rank = rank};
  for (uint32_t i = 0; valid && i < rank; ++i) {
    valid = sizes[i] >= 1 && sizes[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256;
    map.sizes[i] = sizes[i];
    map.box[i] = box[i];
    if (i + 1 == rank) break;
    valid &= strides[i] % 16 == 0 && strides[i] < 1ull << 40;
    map.byte_strides[i] = strides[i];
  }
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  memcpy(out, &map, sizeof map);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  if (config->gridDimX - 1 >= INT32_MAX || config->gridDimY > 65535 || config->gridDimZ > 65535 ||
      config->blockDimX > 1024 || config->sharedMemBytes > (unsigned)shared_memory_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (observer) observer(config, parameters);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const int is_shared_memory =
      attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ||
      attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
  // Triton asks only once, so it is told the most of any card. Launches keep to their card's limit.
  *value = is_shared_memory ? 227 * 1024 : attribute == CU_DEVICE_ATTRIBUTE_WARP_SIZE ? 32 : 1;
  return CUDA_SUCCESS;
}

#define ANSWER(call, statement) \
  CUresult call {               \
    statement;                  \
    return CUDA_SUCCESS;        \
  }
ANSWER(cuInit(unsigned flags), )
ANSWER(cuDriverGetVersion(int* version), *version = 13000)
ANSWER(cuGetErrorString(CUresult error, const char** text), *text = "the stand-in refused it")
ANSWER(cuDeviceGet(CUdevice* device, int index), *device = 0)
ANSWER(cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device), *context = (CUcontext)1)
ANSWER(cuCtxGetCurrent(CUcontext* context), *context = (CUcontext)1)
ANSWER(cuCtxSetCurrent(CUcontext context), )
ANSWER(cuCtxGetDevice(CUdevice* device), *device = 0)
ANSWER(cuCtxGetLimit(size_t* value, CUlimit limit), *value = 0)
ANSWER(cuCtxSetLimit(CUlimit limit, size_t value), )
ANSWER(cuModuleLoadData(CUmodule* module, const void* image), *module = (CUmodule)1)
ANSWER(cuModuleUnload(CUmodule module), )
ANSWER(cuModuleGetFunction(CUfunction* f, CUmodule module, const char* name), *f = (CUfunction)1)
ANSWER(cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction f),
       *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
ANSWER(cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value), )
ANSWER(cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config), )
ANSWER(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status), *status = 0)
// Host memory stands in for the card's.
ANSWER(cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer),
       *(CUdeviceptr*)value = pointer)
