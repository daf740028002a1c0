/* A native model: the softmax of each row, at a temperature that the config gives. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <trimaran.h>

typedef struct {
    float temperature;
    float *result; /* kept between batches, and grown when one needs more */
    size_t capacity_bytes;
} softmax;

static trimaran_status fail(trimaran_status status, char *error, const char *cause) {
    snprintf(error, TRIMARAN_ERROR_BYTES, "%s", cause);
    return status;
}

trimaran_status trimaran_create(const trimaran_setup *setup, void **state, char *error) {
    float temperature = 1;
    for (size_t i = 0; i < setup->parameter_count; i++)
        if (strcmp(setup->parameters[i].key, "temperature") == 0)
            temperature = strtof(setup->parameters[i].value, NULL);
    if (!(temperature > 0))
        return fail(TRIMARAN_INVALID, error, "temperature must be a number above 0");

    softmax *model = calloc(1, sizeof *model);
    if (!model)
        return fail(TRIMARAN_FAILED, error, "out of memory");
    model->temperature = temperature;
    *state = model;
    return TRIMARAN_OK;
}

static void softmax_row(const float *scores, float *result, int64_t length, float temperature) {
    float highest = -INFINITY, total = 0;
    for (int64_t i = 0; i < length; i++)
        highest = fmaxf(highest, scores[i]);
    for (int64_t i = 0; i < length; i++)
        total += result[i] = expf((scores[i] - highest) / temperature);
    for (int64_t i = 0; i < length; i++)
        result[i] /= total;
}

trimaran_status trimaran_execute(void *state, const trimaran_tensor *inputs, size_t input_count,
                                 trimaran_tensor *outputs, size_t output_count, char *error) {
    softmax *model = state;
    const trimaran_tensor *scores = &inputs[0];
    trimaran_tensor *probabilities = &outputs[0];
    /* The server has checked the request against the config, but only this code can check the config. */
    if (input_count != 1 || output_count != 1 || scores->rank != 2 || scores->datatype != TRIMARAN_FP32 ||
        probabilities->datatype != TRIMARAN_FP32)
        return fail(TRIMARAN_FAILED, error, "the config must have one FP32 input and output, of [batch, length]");
    const int64_t rows = scores->shape[0], length = scores->shape[1];
    if (length == 0)
        return fail(TRIMARAN_INVALID, error, "a row needs at least one score");

    if (model->capacity_bytes < scores->size_bytes) {
        float *grown = realloc(model->result, scores->size_bytes);
        if (!grown)
            return fail(TRIMARAN_FAILED, error, "out of memory");
        model->result = grown;
        model->capacity_bytes = scores->size_bytes;
    }
    for (int64_t row = 0; row < rows; row++)
        softmax_row((const float *)scores->data + row * length, model->result + row * length, length,
                    model->temperature);

    probabilities->rank = 2;
    probabilities->shape[0] = rows;
    probabilities->shape[1] = length;
    probabilities->data = model->result;
    probabilities->size_bytes = scores->size_bytes;
    return TRIMARAN_OK;
}

void trimaran_destroy(void *state) {
    softmax *model = state;
    free(model->result);
    free(model);
}
