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

/* Normalise the samples' observations, and run the first `layers` layers on them. */
static void forward(const Network *network, int64_t layers, const Rows *obs, const int64_t *samples, int64_t count) {
    Feature *inputs = network->features;
    for (int64_t field = 0; field < network->field_count; inputs += obs[field++].width) {
        gather(inputs, obs[field], samples, count);
        for (int64_t i = 0; i < obs[field].width; i++) normalize(&network->normalizers[field], i, inputs[i], count);
    }
    for (const Layer *next = network->layers; next < network->layers + layers; next++) {
        Layer layer = *next;
        Feature *in = network->features + layer.input, *out = network->features + layer.output;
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

/* Add the tile's share to the gradient. `feature_gradients` holds the heads' gradients, and is zero elsewhere. */
static void backward(const Learner *learner, int64_t count) {
    const Network *network = &learner->network;
    for (int64_t index = network->layer_count - 1, width = whole_vectors(count); index >= 0; index--) {
        Layer layer = network->layers[index];
        float *of_weight = learner->gradient + layer.gradient, *of_bias = of_weight + layer.outputs * layer.inputs;
        for (int64_t i = 0; i < layer.outputs; i++) {
            const float *restrict out = network->features[layer.output + i];
            float *restrict of_out = learner->feature_gradients[layer.output + i];
            if (layer.activation == RELU) EACH_SAMPLE of_out[s] = out[s] > 0 ? of_out[s] : 0;
            if (layer.activation == ELU) EACH_SAMPLE of_out[s] *= out[s] > 0 ? 1 : out[s] + 1;
            if (layer.activation == TANH) EACH_SAMPLE of_out[s] *= 1 - out[s] * out[s];
            of_bias[i] += sum_of(of_out, width);
        }
        if (!layer.inputs) continue;

        /* A row's last vector may reach into what follows the row, and adds the padding's zeros there. */
        const float *of_outputs = learner->feature_gradients[layer.output];
        int64_t padded = whole_vectors(layer.inputs);
        transpose(learner->transposed, network->features + layer.input, layer.inputs, width);
        Strided by_sample = {of_outputs, TILE, 1}, weight = {layer.weight, 1, layer.inputs};
        multiply(of_weight, layer.inputs, by_sample, learner->transposed, padded, layer.outputs, count, padded);
        if (layer.input >= network->observed)
            multiply(learner->feature_gradients[layer.input], TILE, weight, of_outputs, TILE, layer.inputs,
                     layer.outputs, width);
    }
}
