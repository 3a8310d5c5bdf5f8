// The functions that native.py calls. An engine takes one call at a time, and trusts its pointers and sizes.
#include <new>
#include <string_view>
#include <system_error>

#include "replay.h"

namespace ledgerserve {
namespace {

struct Engine {
  const Kernels& kernels;
  Pool pool;
  Replay replay;

  Engine(const Kernels& kernels, int threads) : kernels(kernels), pool(threads), replay(kernels, pool) {}
};

const Kernels* find_kernels(std::string_view isa) {
  if (isa == "avx512") return avx512_kernels();
  if (isa == "avx2") return avx2_kernels();
  return isa == "portable" ? portable_kernels() : nullptr;
}

// Both failures happen only between jobs, so the engine is still sound.
template <class Body>
Status guarded(const Body& body) {
  try {
    body();
    return Status::kDone;
  } catch (const std::bad_alloc&) {
    return Status::kNoMemory;
  } catch (const UnknownFormat&) {
    return Status::kUnknownFormat;
  }
}

}  // namespace

#define LS_EXPORT extern "C" __attribute__((visibility("default")))

LS_EXPORT int ls_abi_version() { return kAbiVersion; }

LS_EXPORT bool ls_supports(const char* isa) { return find_kernels(isa) != nullptr; }

// Null if the threads could not be started.
LS_EXPORT Engine* ls_create(const char* isa, int threads) {
  try {
    return new Engine(*find_kernels(isa), threads);
  } catch (const std::system_error&) {
    return nullptr;
  }
}

LS_EXPORT void ls_destroy(Engine* engine) { delete engine; }

LS_EXPORT Status ls_matrix_bytes(Engine* engine, const Matrix* matrix, size_t* bytes) {
  return guarded([&] { *bytes = engine->kernels.matrix_bytes(*matrix); });
}

LS_EXPORT Status ls_pack(Engine* engine, const Source* source, const Matrix* matrix) {
  return guarded([&] { engine->kernels.pack(engine->pool, *source, *matrix); });
}

LS_EXPORT Status ls_forward(Engine* engine, const Program* program, const Batch* batch) {
  return guarded([&] { engine->replay.run(*program, *batch); });
}

LS_EXPORT Status ls_resume(Engine* engine, const Program* program, int exchanged_rows) {
  return guarded([&] { engine->replay.resume(*program, exchanged_rows); });
}

LS_EXPORT Status ls_linear(Engine* engine, const Op* op, int rows) {
  return guarded([&] { engine->kernels.linear(engine->pool, *op, rows, nullptr); });
}

LS_EXPORT void ls_sample(Engine* engine, const Rows* logits, int rows, int vocab, const Draws* draws, int32_t* tokens) {
  engine->kernels.sample(engine->pool, *logits, rows, vocab, *draws, tokens);
}

LS_EXPORT Status ls_logprobs(Engine* engine, const Rows* logits, int rows, int vocab, const Scores* scores) {
  return guarded([&] { engine->kernels.logprobs(engine->pool, *logits, rows, vocab, *scores); });
}

}  // namespace ledgerserve
