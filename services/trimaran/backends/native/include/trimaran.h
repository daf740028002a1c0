/* Trimaran's interface for native models: a shared library that defines the three functions at the end of this file.
 *
 * Each model instance is a process of its own. It calls trimaran_create once, trimaran_execute for each batch, and
 * trimaran_destroy when it stops in good order, always on one thread. The library links against nothing of Trimaran's.
 */
#ifndef TRIMARAN_H
#define TRIMARAN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises with any change to this file that a compiled library could notice. */
#define TRIMARAN_ABI_VERSION 1

#define TRIMARAN_MAX_RANK 16
#define TRIMARAN_ERROR_BYTES 1024 /* the size of each `error` buffer, with its closing zero */
#define TRIMARAN_EXPORT __attribute__((visibility("default")))

/* With any status but TRIMARAN_OK, write the cause to `error`, in UTF-8. The client sees it. */
typedef int32_t trimaran_status;
enum {
    TRIMARAN_OK = 0,
    TRIMARAN_INVALID = 1, /* the request or the config is at fault */
    TRIMARAN_FAILED = 2,  /* the model is at fault, but can go on */
    TRIMARAN_BROKEN = 3   /* it cannot go on: the instance is replaced */
};

/* The numbers are those of the config's data_type. */
typedef int32_t trimaran_datatype;
enum {
    TRIMARAN_BOOL = 1, /* one byte */
    TRIMARAN_UINT8 = 2,
    TRIMARAN_UINT16 = 3,
    TRIMARAN_UINT32 = 4,
    TRIMARAN_UINT64 = 5,
    TRIMARAN_INT8 = 6,
    TRIMARAN_INT16 = 7,
    TRIMARAN_INT32 = 8,
    TRIMARAN_INT64 = 9,
    TRIMARAN_FP16 = 10,
    TRIMARAN_FP32 = 11,
    TRIMARAN_FP64 = 12,
    TRIMARAN_BYTES = 13, /* each element follows its length, a little-endian uint32 that may be unaligned */
    TRIMARAN_BF16 = 14
};

/* Row-major, in host memory. With a max_batch_size, shape[0] counts the rows of the whole batch. */
typedef struct {
    const char *name;
    trimaran_datatype datatype;
    int32_t rank;
    int64_t shape[TRIMARAN_MAX_RANK];
    const void *data;
    size_t size_bytes;
} trimaran_tensor;

typedef struct {
    const char *key;
    const char *value;
} trimaran_parameter;

/* Valid until trimaran_create returns. */
typedef struct {
    const char *model_name;
    const char *instance_name;
    const char *version_folder; /* where the model's other files are */
    const char *config_json;    /* the whole config, as a Python model gets it */
    const trimaran_parameter *parameters; /* the config's, laid over --backend-config=native,KEY=VALUE */
    size_t parameter_count;
    int32_t threads; /* this instance's share of the CPUs */
    int32_t gpu;     /* the CUDA device of a KIND_GPU instance; otherwise -1 */
} trimaran_setup;

/* Sets *state, which the other two functions get back. After a failure, trimaran_destroy is not called. */
TRIMARAN_EXPORT trimaran_status trimaran_create(const trimaran_setup *setup, void **state, char *error);

/* Runs one batch. Both lists are in the order of the config. Inputs that the server makes (sequence controls, states,
 * batch inputs) follow the others, as do the outputs that are states.
 *
 * Inputs are aligned, read-only and valid until this returns. An optional one that was not sent has a rank of -1.
 * Outputs come with their name and datatype: set the other four fields of each. Their data stays the library's own,
 * and is copied before the next call.
 */
TRIMARAN_EXPORT trimaran_status trimaran_execute(void *state, const trimaran_tensor *inputs, size_t input_count,
                                                 trimaran_tensor *outputs, size_t output_count, char *error);

TRIMARAN_EXPORT void trimaran_destroy(void *state);

/* Including this file defines it. A library in another language exports its own. */
TRIMARAN_EXPORT uint32_t trimaran_abi_version(void);
__attribute__((weak)) uint32_t trimaran_abi_version(void) { return TRIMARAN_ABI_VERSION; }

#ifdef __cplusplus
}
#endif

#endif
