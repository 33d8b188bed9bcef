/* The forward and backward passes over one tile. A tile's `count` samples are padded with zeros to whole vectors. */

#define EACH_SAMPLE for (int64_t s = 0; s < whole_vectors(count); s++)

static inline int64_t tile_size(int64_t left) { return left < TILE ? left : TILE; }

static void gather(Feature *tile, Rows rows, const int64_t *samples, int64_t count) {
    for (int64_t s = 0; s < count; s++)
        for (int64_t i = 0; i < rows.width; i++) tile[i][s] = element(rows, samples[s], i);
    for (int64_t s = count; s < whole_vectors(count); s++)
        for (int64_t i = 0; i < rows.width; i++) tile[i][s] = 0;
}

static void scatter(Rows rows, int64_t column, const float *feature, const int64_t *samples, int64_t count) {
    for (int64_t s = 0; s < count; s++) ((float *)(rows.data + samples[s] * rows.stride))[column] = feature[s];
}

#define RMS_EPSILON 1e-5f

/* The reciprocal of each sample's root mean square. */
static void inverse_rms(float *restrict inverse, const Feature *in, int64_t size, int64_t count) {
    EACH_SAMPLE inverse[s] = 0;
    for (int64_t i = 0; i < size; i++) EACH_SAMPLE inverse[s] += in[i][s] * in[i][s];
    EACH_SAMPLE inverse[s] = 1 / sqrtf(inverse[s] / size + RMS_EPSILON);
}

static void normalized_relu(Layer layer, const Feature *restrict in, Feature *restrict out, int64_t count) {
    Feature inverse;
    inverse_rms(inverse, in, layer.inputs, count);
    for (int64_t i = 0; i < layer.outputs; i++) {
        float gain = layer.bias[i];
        EACH_SAMPLE out[i][s] = clamp(in[i][s] * inverse[s] * gain, 0, INFINITY);
    }
}

/* Write the gradient of its inputs, and add that of its gains unless `of_gain` is null. */
static void normalized_relu_backward(Layer layer, const Feature *restrict in, const Feature *restrict of_out,
                                     Feature *restrict of_in, float *of_gain, int64_t count) {
    Feature inverse, along = {0}, products;
    inverse_rms(inverse, in, layer.inputs, count);
    for (int64_t i = 0; i < layer.outputs; i++) {
        float gain = layer.bias[i];
        EACH_SAMPLE {
            float passed = in[i][s] * gain > 0 ? of_out[i][s] : 0;
            of_in[i][s] = passed * gain * inverse[s], products[s] = passed * in[i][s] * inverse[s];
            along[s] += products[s] * gain;
        }
        if (of_gain) of_gain[i] += sum_of(products, whole_vectors(count));
    }
    EACH_SAMPLE along[s] *= inverse[s] * inverse[s] / layer.inputs;
    for (int64_t i = 0; i < layer.inputs; i++) EACH_SAMPLE of_in[i][s] -= along[s] * in[i][s];
}

/* Run the first `layers` layers on the inputs that are in place. */
static void run_layers(const Network *network, int64_t layers, int64_t count) {
    for (const Layer *next = network->layers; next < network->layers + layers; next++) {
        Layer layer = *next;
        Feature *in = network->features + layer.input, *out = network->features + layer.output;
        if (layer.activation == NORMALIZED_RELU) {
            normalized_relu(layer, in, out, count);
            continue;
        }
        for (int64_t i = 0; i < layer.outputs; i++) {
            float bias = layer.bias[i];
            EACH_SAMPLE out[i][s] = bias;
        }
        Strided weight = {layer.weight, layer.inputs, 1};
        if (layer.inputs) multiply(*out, TILE, weight, *in, TILE, layer.outputs, layer.inputs, whole_vectors(count));
        for (int64_t i = 0; i < layer.outputs; i++) {
            if (layer.activation == RELU) EACH_SAMPLE out[i][s] = out[i][s] < 0 ? 0 : out[i][s];
            if (layer.activation == ELU) EACH_SAMPLE out[i][s] = elu(out[i][s]);
            if (layer.activation == TANH) EACH_SAMPLE out[i][s] = hyperbolic_tangent(out[i][s]);
        }
    }
}

/* Normalise the samples' observations, and run the first `layers` layers on them. */
static void forward(const Network *network, int64_t layers, const Rows *obs, const int64_t *samples, int64_t count) {
    Feature *inputs = network->features;
    for (int64_t field = 0; field < network->field_count; inputs += obs[field++].width) {
        gather(inputs, obs[field], samples, count);
        for (int64_t i = 0; i < obs[field].width; i++) normalize(&network->normalizers[field], i, inputs[i], count);
    }
    run_layers(network, layers, count);
}

typedef enum { OF_WEIGHTS, OF_INPUTS } Wanted;

/* Add the tile's share to the gradient of the weights, or else find that of the network's inputs. `feature_gradients`
   holds the heads' gradients, and is zero elsewhere. */
static void backward(const Trainable *model, int64_t count, Wanted wanted) {
    const Network *network = &model->network;
    for (int64_t index = network->layer_count - 1, width = whole_vectors(count); index >= 0; index--) {
        Layer layer = network->layers[index];
        if (layer.activation == NORMALIZED_RELU) {
            Feature *gradients = model->feature_gradients;
            float *of_gain = wanted == OF_WEIGHTS ? model->gradient + layer.gradient : NULL;
            normalized_relu_backward(layer, network->features + layer.input, gradients + layer.output,
                                     gradients + layer.input, of_gain, count);
            continue;
        }
        float *of_weight = model->gradient + layer.gradient, *of_bias = of_weight + layer.outputs * layer.inputs;
        for (int64_t i = 0; i < layer.outputs; i++) {
            const float *restrict out = network->features[layer.output + i];
            float *restrict of_out = model->feature_gradients[layer.output + i];
            if (layer.activation == RELU) EACH_SAMPLE of_out[s] = out[s] > 0 ? of_out[s] : 0;
            if (layer.activation == ELU) EACH_SAMPLE of_out[s] *= out[s] > 0 ? 1 : out[s] + 1;
            if (layer.activation == TANH) EACH_SAMPLE of_out[s] *= 1 - out[s] * out[s];
            if (wanted == OF_WEIGHTS) of_bias[i] += sum_of(of_out, width);
        }
        if (!layer.inputs) continue;

        /* A row's last vector may reach into what follows the row, and adds the padding's zeros there. */
        const float *of_outputs = model->feature_gradients[layer.output];
        int64_t padded = whole_vectors(layer.inputs);
        Strided by_sample = {of_outputs, TILE, 1}, weight = {layer.weight, 1, layer.inputs};
        if (wanted == OF_WEIGHTS) {
            transpose(model->transposed, network->features + layer.input, layer.inputs, width);
            multiply(of_weight, layer.inputs, by_sample, model->transposed, padded, layer.outputs, count, padded);
        }
        if (wanted == OF_INPUTS || layer.input >= network->observed)
            multiply(model->feature_gradients[layer.input], TILE, weight, of_outputs, TILE, layer.inputs,
                     layer.outputs, width);
    }
}
