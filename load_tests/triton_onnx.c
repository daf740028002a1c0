// An `onnxruntime` backend for Triton, whose wheel has only the Python one. scripts/install-peers builds it.
//
// As in NVIDIA's backend, the model runs inside Triton's process, with a session for each instance. It serves
// VERSION/model.onnx on the CPU, with any number of numeric inputs and outputs of any shape. The config must list them,
// and may set `intra_op_thread_count` (default 1). A batch costs at most one copy of each tensor, into buffers that are
// kept, and an input that already lies in one piece is not copied.
#include <inttypes.h>
#include <limits.h>
#include <onnxruntime_c_api.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// The wheel has no headers either, so this declares what is used of Triton's backend API.
typedef struct Error Error;  // null for success
typedef struct Backend Backend;
typedef struct Model Model;
typedef struct Instance Instance;
typedef struct Message Message;
typedef struct Request Request;
typedef struct Response Response;
typedef struct Input Input;
typedef struct Output Output;
enum { ERROR_INTERNAL = 1, MEMORY_CPU = 0, RESPONSE_IS_FINAL = 1, RELEASE_WHOLE_REQUEST = 1, CONFIG_FORMAT = 1 };

Error *TRITONSERVER_ErrorNew(int code, const char *message);
const char *TRITONSERVER_ErrorMessage(Error *);
void TRITONSERVER_ErrorDelete(Error *);
Error *TRITONSERVER_MessageSerializeToJson(Message *, const char **json, size_t *size);
Error *TRITONSERVER_MessageDelete(Message *);
Error *TRITONBACKEND_ModelConfig(Model *, uint32_t format, Message **);
Error *TRITONBACKEND_ModelRepository(Model *, int *artifact_type, const char **location);
Error *TRITONBACKEND_ModelVersion(Model *, uint64_t *);
Error *TRITONBACKEND_ModelInstanceModel(Instance *, Model **);
Error *TRITONBACKEND_ModelInstanceSetState(Instance *, void *);
Error *TRITONBACKEND_ModelInstanceState(Instance *, void **);
Error *TRITONBACKEND_ModelInstanceReportStatistics(Instance *, Request *, bool success, uint64_t start_ns,
                                                   uint64_t compute_start_ns, uint64_t compute_end_ns, uint64_t end_ns);
Error *TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance *, uint64_t batch_size, uint64_t start_ns,
                                                        uint64_t compute_start_ns, uint64_t compute_end_ns, uint64_t end_ns);
Error *TRITONBACKEND_RequestInput(Request *, const char *name, Input **);
Error *TRITONBACKEND_RequestOutputCount(Request *, uint32_t *);
Error *TRITONBACKEND_RequestOutputName(Request *, uint32_t index, const char **);
Error *TRITONBACKEND_RequestRelease(Request *, uint32_t flags);
Error *TRITONBACKEND_InputProperties(Input *, const char **name, int *datatype, const int64_t **shape, uint32_t *rank,
                                     uint64_t *size, uint32_t *buffer_count);
Error *TRITONBACKEND_InputBuffer(Input *, uint32_t index, const void **, uint64_t *size, int *memory_type, int64_t *memory_id);
Error *TRITONBACKEND_ResponseNew(Response **, Request *);
Error *TRITONBACKEND_ResponseOutput(Response *, Output **, const char *name, int datatype, const int64_t *shape, uint32_t rank);
Error *TRITONBACKEND_ResponseSend(Response *, uint32_t flags, Error *);
Error *TRITONBACKEND_OutputBuffer(Output *, void **, uint64_t size, int *memory_type, int64_t *memory_id);

#define TRY(call)                 \
    do {                          \
        Error *error_ = (call);   \
        if (error_) return error_; \
    } while (0)
#define TRY_ORT(call) TRY(from_status(ort->call))
#define ONNX(type) ONNX_TENSOR_ELEMENT_DATA_TYPE_##type

enum { MOST_TENSORS = 16, MOST_DIMENSIONS = 16 };

// Each at the index that is Triton's number for it.
static const struct {
    ONNXTensorElementDataType onnx;
    size_t bytes;
} DATATYPES[] = {
    {ONNX(UNDEFINED), 0}, {ONNX(BOOL), 1},  {ONNX(UINT8), 1}, {ONNX(UINT16), 2}, {ONNX(UINT32), 4},
    {ONNX(UINT64), 8},    {ONNX(INT8), 1},  {ONNX(INT16), 2}, {ONNX(INT32), 4},  {ONNX(INT64), 8},
    {ONNX(FLOAT16), 2},   {ONNX(FLOAT), 4}, {ONNX(DOUBLE), 8},
};
enum { DATATYPE_COUNT = sizeof DATATYPES / sizeof *DATATYPES };

typedef struct {
    char *data;
    size_t capacity;
} Buffer;

// An output of the batch that has just run.
typedef struct {
    int datatype;
    size_t rank, bytes;
    int64_t shape[MOST_DIMENSIONS];
    char *data;
} Result;

// One instance.
typedef struct {
    OrtSession *session;
    bool is_batched;
    size_t input_count, output_count;
    char *input_names[MOST_TENSORS], *output_names[MOST_TENSORS];
    Buffer gathered[MOST_TENSORS];
    OrtValue *inputs[MOST_TENSORS], *outputs[MOST_TENSORS];
    Result results[MOST_TENSORS];
} Runner;

static const OrtApi *ort;
static OrtEnv *ort_env;
static OrtAllocator *name_allocator;
static OrtMemoryInfo *host_memory;

static Error *failure(const char *message) { return TRITONSERVER_ErrorNew(ERROR_INTERNAL, message); }

static Error *from_status(OrtStatus *status) {
    if (!status) return NULL;
    Error *error = failure(ort->GetErrorMessage(status));
    ort->ReleaseStatus(status);
    return error;
}

// For an error that no client can be told of.
static void log_error(Error *error) {
    if (!error) return;
    fprintf(stderr, "onnxruntime backend: %s\n", TRITONSERVER_ErrorMessage(error));
    TRITONSERVER_ErrorDelete(error);
}

static uint64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// The first whole number after a key of the config's JSON.
static int config_number(const char *json, const char *quoted_key, int otherwise) {
    const char *key = strstr(json, quoted_key);
    const char *digits = key ? strpbrk(key, "0123456789") : NULL;
    return digits ? atoi(digits) : otherwise;
}

static Error *open_session(Runner *runner, Model *model, OrtSessionOptions *options) {
    Message *config;
    const char *json, *folder;
    size_t json_size;
    TRY(TRITONBACKEND_ModelConfig(model, CONFIG_FORMAT, &config));
    TRY(TRITONSERVER_MessageSerializeToJson(config, &json, &json_size));
    runner->is_batched = config_number(json, "\"max_batch_size\"", 0) > 0;
    int threads = config_number(json, "\"intra_op_thread_count\"", 1);
    TRY(TRITONSERVER_MessageDelete(config));

    TRY_ORT(SetIntraOpNumThreads(options, threads));
    // A thread that spins between runs takes its core from the rest of the server.
    TRY_ORT(AddSessionConfigEntry(options, "session.force_spinning_stop", "1"));

    int artifact_type;
    uint64_t version;
    char path[PATH_MAX];
    TRY(TRITONBACKEND_ModelRepository(model, &artifact_type, &folder));
    TRY(TRITONBACKEND_ModelVersion(model, &version));
    snprintf(path, sizeof path, "%s/%" PRIu64 "/model.onnx", folder, version);
    TRY_ORT(CreateSession(ort_env, path, options, &runner->session));

    TRY_ORT(SessionGetInputCount(runner->session, &runner->input_count));
    TRY_ORT(SessionGetOutputCount(runner->session, &runner->output_count));
    if (!runner->input_count || runner->input_count > MOST_TENSORS || runner->output_count > MOST_TENSORS)
        return failure("a model must have 1 to 16 inputs, and at most 16 outputs");
    for (size_t index = 0; index < runner->input_count; index++)
        TRY_ORT(SessionGetInputName(runner->session, index, name_allocator, &runner->input_names[index]));
    for (size_t index = 0; index < runner->output_count; index++)
        TRY_ORT(SessionGetOutputName(runner->session, index, name_allocator, &runner->output_names[index]));
    return NULL;
}

static void free_runner(Runner *runner) {
    if (!runner) return;
    for (size_t index = 0; index < MOST_TENSORS; index++) {
        if (runner->input_names[index]) name_allocator->Free(name_allocator, runner->input_names[index]);
        if (runner->output_names[index]) name_allocator->Free(name_allocator, runner->output_names[index]);
        free(runner->gathered[index].data);
    }
    ort->ReleaseSession(runner->session);
    free(runner);
}

static Error *reserve(Buffer *buffer, size_t bytes) {
    if (bytes <= buffer->capacity) return NULL;
    free(buffer->data);
    size_t capacity = (bytes + 63) / 64 * 64;
    buffer->data = aligned_alloc(64, capacity);
    buffer->capacity = buffer->data ? capacity : 0;
    return buffer->data ? NULL : failure("there is no memory for the batch");
}

// Makes the batch's tensor for one input, and notes each request's rows. Triton batches only shapes that agree.
static Error *gather(Runner *runner, size_t index, Request **requests, uint32_t count, int64_t *rows) {
    Input *inputs[count];
    uint32_t piece_counts[count], rank = 0;
    const int64_t *own_shape = NULL;
    int64_t shape[MOST_DIMENSIONS], total_rows = 0;
    uint64_t total_bytes = 0, bytes;
    int datatype = 0;
    for (uint32_t at = 0; at < count; at++) {
        TRY(TRITONBACKEND_RequestInput(requests[at], runner->input_names[index], &inputs[at]));
        TRY(TRITONBACKEND_InputProperties(inputs[at], NULL, &datatype, &own_shape, &rank, &bytes, &piece_counts[at]));
        rows[at] = runner->is_batched ? own_shape[0] : 1;
        total_rows += rows[at];
        total_bytes += bytes;
    }
    if (datatype >= DATATYPE_COUNT || rank > MOST_DIMENSIONS) return failure("an input must be numeric, and of rank 16 at most");
    memcpy(shape, own_shape, rank * sizeof *shape);
    if (runner->is_batched) shape[0] = total_rows;

    Buffer *buffer = &runner->gathered[index];
    const void *data = buffer->data;
    size_t filled = 0;
    for (uint32_t at = 0; at < count; at++) {
        for (uint32_t number = 0; number < piece_counts[at]; number++) {
            const void *piece;
            int memory_type = MEMORY_CPU;
            int64_t memory_id = 0;
            TRY(TRITONBACKEND_InputBuffer(inputs[at], number, &piece, &bytes, &memory_type, &memory_id));
            if (bytes == total_bytes) {
                data = piece;
            } else if (bytes) {
                TRY(reserve(buffer, total_bytes));
                memcpy(buffer->data + filled, piece, bytes);
                filled += bytes;
                data = buffer->data;
            }
        }
    }
    TRY_ORT(CreateTensorWithDataAsOrtValue(host_memory, (void *)data, total_bytes, shape, rank, DATATYPES[datatype].onnx,
                                           &runner->inputs[index]));
    return NULL;
}

static Error *describe(const OrtTensorTypeAndShapeInfo *info, Result *result) {
    ONNXTensorElementDataType type;
    size_t elements;
    TRY_ORT(GetTensorElementType(info, &type));
    TRY_ORT(GetTensorShapeElementCount(info, &elements));
    TRY_ORT(GetDimensionsCount(info, &result->rank));
    result->datatype = DATATYPE_COUNT - 1;
    while (result->datatype && DATATYPES[result->datatype].onnx != type) result->datatype--;
    if (!result->datatype || result->rank > MOST_DIMENSIONS) return failure("an output must be numeric, and of rank 16 at most");
    result->bytes = elements * DATATYPES[result->datatype].bytes;
    TRY_ORT(GetDimensions(info, result->shape, result->rank));
    return NULL;
}

static Error *run(Runner *runner, int64_t total_rows) {
    TRY_ORT(Run(runner->session, NULL, (const char *const *)runner->input_names, (const OrtValue *const *)runner->inputs,
                runner->input_count, (const char *const *)runner->output_names, runner->output_count, runner->outputs));
    for (size_t index = 0; index < runner->output_count; index++) {
        Result *result = &runner->results[index];
        OrtTensorTypeAndShapeInfo *info;
        TRY_ORT(GetTensorTypeAndShape(runner->outputs[index], &info));
        Error *error = describe(info, result);
        ort->ReleaseTensorTypeAndShapeInfo(info);
        TRY(error);
        TRY_ORT(GetTensorMutableData(runner->outputs[index], (void **)&result->data));
        if (runner->is_batched && (!result->rank || result->shape[0] != total_rows))
            return failure("an output's first dimension must be the batch size");
    }
    return NULL;
}

// Gives a response its rows of each output that the request wants.
static Error *scatter(Runner *runner, Request *request, Response *response, int64_t first_row, int64_t rows, int64_t total_rows) {
    uint32_t wanted;
    TRY(TRITONBACKEND_RequestOutputCount(request, &wanted));
    for (uint32_t number = 0; number < wanted; number++) {
        const char *name;
        size_t index = 0;
        TRY(TRITONBACKEND_RequestOutputName(request, number, &name));
        while (index < runner->output_count && strcmp(name, runner->output_names[index])) index++;
        if (index == runner->output_count) return failure("the config names an output that model.onnx lacks");

        Result *result = &runner->results[index];
        size_t row_bytes = result->bytes / total_rows;
        Output *output;
        void *destination;
        int memory_type = MEMORY_CPU;
        int64_t memory_id = 0;
        if (runner->is_batched) result->shape[0] = rows;
        TRY(TRITONBACKEND_ResponseOutput(response, &output, name, result->datatype, result->shape, result->rank));
        TRY(TRITONBACKEND_OutputBuffer(output, &destination, rows * row_bytes, &memory_type, &memory_id));
        if (row_bytes) memcpy(destination, result->data + first_row * row_bytes, rows * row_bytes);
    }
    return NULL;
}

Error *TRITONBACKEND_Initialize(Backend *backend) {
    (void)backend;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!ort) return failure("ONNX Runtime is older than the header that this backend was built with");
    TRY_ORT(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "triton", &ort_env));
    TRY_ORT(GetAllocatorWithDefaultOptions(&name_allocator));
    TRY_ORT(CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host_memory));
    return NULL;
}

Error *TRITONBACKEND_ModelInstanceInitialize(Instance *instance) {
    Model *model;
    OrtSessionOptions *options;
    TRY(TRITONBACKEND_ModelInstanceModel(instance, &model));
    TRY_ORT(CreateSessionOptions(&options));
    Runner *runner = calloc(1, sizeof *runner);
    Error *error = runner ? open_session(runner, model, options) : failure("there is no memory for the instance");
    ort->ReleaseSessionOptions(options);
    if (!error) return TRITONBACKEND_ModelInstanceSetState(instance, runner);
    free_runner(runner);
    return error;
}

Error *TRITONBACKEND_ModelInstanceFinalize(Instance *instance) {
    void *runner;
    TRY(TRITONBACKEND_ModelInstanceState(instance, &runner));
    free_runner(runner);
    return NULL;
}

// Once it has its runner, it answers and releases every request, even if the batch fails.
Error *TRITONBACKEND_ModelInstanceExecute(Instance *instance, Request **requests, uint32_t count) {
    void *state;
    TRY(TRITONBACKEND_ModelInstanceState(instance, &state));
    Runner *runner = state;
    Error *batch_error = NULL;
    int64_t rows[count], total_rows = 0, first_row = 0;
    memset(rows, 0, sizeof rows);

    uint64_t start_ns = monotonic_ns();
    for (size_t index = 0; index < runner->input_count && !batch_error; index++)
        batch_error = gather(runner, index, requests, count, rows);
    for (uint32_t at = 0; at < count; at++) total_rows += rows[at];
    uint64_t compute_start_ns = monotonic_ns();
    if (!batch_error) batch_error = total_rows ? run(runner, total_rows) : failure("the batch has no rows");
    uint64_t compute_end_ns = monotonic_ns();

    for (uint32_t at = 0; at < count; first_row += rows[at++]) {
        Response *response = NULL;
        Error *error = TRITONBACKEND_ResponseNew(&response, requests[at]);
        if (!error && !batch_error) error = scatter(runner, requests[at], response, first_row, rows[at], total_rows);
        if (response) log_error(TRITONBACKEND_ResponseSend(response, RESPONSE_IS_FINAL, error ? error : batch_error));
        log_error(TRITONBACKEND_ModelInstanceReportStatistics(instance, requests[at], !error && !batch_error, start_ns,
                                                              compute_start_ns, compute_end_ns, monotonic_ns()));
        log_error(TRITONBACKEND_RequestRelease(requests[at], RELEASE_WHOLE_REQUEST));
        log_error(error);
    }
    if (!batch_error)
        log_error(TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, total_rows, start_ns, compute_start_ns,
                                                                   compute_end_ns, monotonic_ns()));
    log_error(batch_error);

    for (size_t index = 0; index < runner->input_count; index++) ort->ReleaseValue(runner->inputs[index]);
    for (size_t index = 0; index < runner->output_count; index++) ort->ReleaseValue(runner->outputs[index]);
    memset(runner->inputs, 0, sizeof runner->inputs);
    memset(runner->outputs, 0, sizeof runner->outputs);
    return NULL;
}
