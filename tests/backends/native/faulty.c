/* Goes wrong in the way that its first input chooses. With 0 it describes how it was set up. Valid as C and as C++. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <trimaran.h>

static char setup_text[4096], farewell_path[4096], packed[8192];

trimaran_status trimaran_create(const trimaran_setup *setup, void **state, char *error) {
    snprintf(setup_text, sizeof setup_text, "\"%s\", \"%s\", %d, %d, %s", setup->model_name, setup->instance_name,
             setup->threads, setup->gpu, setup->config_json);
    for (size_t i = 0; i < setup->parameter_count; i++)
        if (strcmp(setup->parameters[i].key, "farewell") == 0)
            snprintf(farewell_path, sizeof farewell_path, "%s", setup->parameters[i].value);
    *state = strdup(setup->version_folder);
    return TRIMARAN_OK;
}

trimaran_status trimaran_execute(void *state, const trimaran_tensor *inputs, size_t input_count,
                                 trimaran_tensor *outputs, size_t output_count, char *error) {
    const uint32_t length = snprintf(packed + 4, sizeof packed - 4, "[%d, %s]", inputs[1].rank, setup_text);
    memcpy(packed, &length, 4);
    trimaran_tensor *text = &outputs[0], *echo = &outputs[1];
    const int32_t fault = *(const int32_t *)inputs[0].data;
    if (fault == 1)
        return TRIMARAN_OK;
    text->rank = echo->rank = 1;
    text->shape[0] = echo->shape[0] = 1;
    text->data = packed;
    text->size_bytes = 4 + length;
    echo->data = inputs[0].data;
    echo->size_bytes = 4;

    switch (fault) {
    case 2: echo->shape[0] = 1000000; break;
    case 3: echo->shape[0] = -1; break;
    case 4: echo->rank = 99; break;
    case 5: echo->data = NULL; break;
    case 6: text->size_bytes--; break;
    case 7: text->shape[0] = 2; break;
    case 8: return 42;
    case 9: memset(error, 0xff, TRIMARAN_ERROR_BYTES); return TRIMARAN_FAILED;
    case 10: strcpy(error, "the heap is damaged"); return TRIMARAN_BROKEN;
    case 11: _Exit(70);
    }
    return TRIMARAN_OK;
}

#ifndef WITHOUT_DESTROY
void trimaran_destroy(void *state) {
    FILE *farewell = fopen(farewell_path, "w");
    if (farewell) {
        fputs((const char *)state, farewell);
        fclose(farewell);
    }
    free(state);
}
#endif
