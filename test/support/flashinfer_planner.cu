// FlashInfer's own planners, told that they have a card of capability 9.0 whose memory is the host's.
#include <cuda_runtime.h>

#include <cstring>

extern "C" {
int processors;
}

static cudaError_t attribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrMultiProcessorCount      ? processors
           : which == cudaDevAttrComputeCapabilityMajor ? 9
           : which == cudaDevAttrComputeCapabilityMinor ? 0
                                                        : 227 * 1024;
  return cudaSuccess;
}
#define cudaGetDevice(index) (*(index) = 0, cudaSuccess)
#define cudaDeviceGetAttribute attribute
#define cudaMemcpyAsync(to, from, size, ...) (std::memcpy(to, from, size), cudaSuccess)
#include <flashinfer/attention/scheduler.cuh>

// `n` holds the numbers in the order of the module's `plan`. Gives what went wrong, or null.
extern "C" const char* plan(int64_t* info, bool fa3, void* floats, size_t float_bytes, void* ints, void* pinned,
                            size_t int_bytes, int* queries, int* pages, int* lengths, const int64_t* n) {
  static std::string error;
  std::vector<int64_t> fields;
  try {
    if (fa3) {
      flashinfer::PrefillPlanSM90Info out;
      flashinfer::PrefillSM90Plan(floats, float_bytes, ints, pinned, int_bytes, out, queries, pages, lengths, n[0], n[1],
                                  n[2], n[3], n[6], n[7], n[4], n[8], n[5], 2, nullptr);
      fields = out.ToVector();
    } else {
      flashinfer::PrefillPlanInfo out;
      flashinfer::PrefillPlan(floats, float_bytes, ints, pinned, int_bytes, out, queries, pages, n[0], n[1], n[2], n[3],
                              n[6], n[7], n[4], n[5], 2, n[9], n[10], n[11], n[12], n[13], n[14], nullptr);
      fields = out.ToVector();
    }
  } catch (const std::exception& caught) {
    return (error = caught.what()).c_str();
  }
  std::copy(fields.begin(), fields.end(), info);
  return nullptr;
}
