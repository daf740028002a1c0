/* The model of standard.py. The config lists A, B and each IN_; then MIX, ROWS and each OUT_ in the same order. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <trimaran.h>

enum { MOST_OUTPUTS = 16 };

trimaran_status trimaran_create(const trimaran_setup *setup, void **state, char *error) {
    *state = calloc(MOST_OUTPUTS, sizeof(void *));
    return TRIMARAN_OK;
}

static void *make(void **buffer, trimaran_tensor *output, int64_t rows, int64_t columns, size_t size_bytes) {
    output->rank = 2;
    output->shape[0] = rows;
    output->shape[1] = columns;
    output->size_bytes = size_bytes;
    output->data = *buffer = realloc(*buffer, size_bytes);
    return *buffer;
}

static size_t element_bytes(const trimaran_tensor *tensor, const char *element) {
    uint32_t length;
    if (tensor->datatype != TRIMARAN_BYTES)
        return tensor->size_bytes / (tensor->shape[0] * 2);
    memcpy(&length, element, sizeof length);
    return sizeof length + length;
}

static void swap_columns(const trimaran_tensor *input, char *to) {
    const char *from = input->data;
    for (int64_t row = 0; row < input->shape[0]; row++) {
        const size_t first = element_bytes(input, from), second = element_bytes(input, from + first);
        memcpy(to, from + first, second);
        memcpy(to + second, from, first);
        from += first + second;
        to += first + second;
    }
}

trimaran_status trimaran_execute(void *state, const trimaran_tensor *inputs, size_t input_count,
                                 trimaran_tensor *outputs, size_t output_count, char *error) {
    void **buffers = state;
    const int64_t rows = inputs[0].shape[0], length = inputs[0].shape[1];
    if (inputs[1].shape[1] != length) {
        snprintf(error, TRIMARAN_ERROR_BYTES, "%s and %s must have the same length", inputs[0].name, inputs[1].name);
        return TRIMARAN_INVALID;
    }
    const float *a = inputs[0].data, *b = inputs[1].data;
    float *mix = make(&buffers[0], &outputs[0], rows, length, inputs[0].size_bytes);
    for (int64_t i = 0; i < rows * length; i++)
        mix[i] = tanhf(a[i] * WEIGHT + b[i]);
    int32_t *counts = make(&buffers[1], &outputs[1], rows, 1, rows * sizeof *counts);
    for (int64_t row = 0; row < rows; row++)
        counts[row] = rows;
    for (size_t i = 2; i < input_count; i++)
        swap_columns(&inputs[i], make(&buffers[i], &outputs[i], rows, 2, inputs[i].size_bytes));
    return TRIMARAN_OK;
}

void trimaran_destroy(void *state) {
    void **buffers = state;
    for (int i = 0; i < MOST_OUTPUTS; i++)
        free(buffers[i]);
    free(buffers);
}
