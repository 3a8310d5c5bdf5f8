// Every kernel. This folder is included once for each instruction set, inside that one's namespace.
#include "math.h"
#include "activations.h"
#include "elementwise.h"
#include "prefetch.h"
#include "numbers.h"
#include "codes.h"
#include "weights.h"
#include "low_rank.h"
#include "linear.h"
#include "coded_weights.h"
#include "coded_staging.h"
#include "coded_linear.h"
#include "matrices.h"
#include "kv.h"
#include "attention.h"
#include "bidirectional.h"
#include "key_rows.h"
#include "latent.h"
#include "indexer.h"
#include "recurrent.h"
#include "routing.h"
#include "experts.h"
#include "sampling.h"

constexpr Kernels kKernels{
    matrix_bytes,     pack,  embed,   norm,   elementwise, linear,     store_kv,    attend, attend_latent,
    choose_positions, recur, experts, sample, logprobs,    layer_norm, attend_spans};
