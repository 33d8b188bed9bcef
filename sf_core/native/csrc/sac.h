/* SAC's updates, as in sac/sac.py. */

static void clear_gradient(const Trainable *model) { memset(model->gradient, 0, model->gradient_size * sizeof(float)); }

static void clear_feature_gradients(const Trainable *model) {
    memset(model->feature_gradients, 0, model->network.feature_count * sizeof(Feature));
}

static inline Feature *two_values(Feature *features, const Network *critics) {
    return features + critics->feature_count - 2;
}

/* Sample the policy on `obs`, and run `critics` on its actions. The noise stays in the actor's `actions`. */
static void criticise_policy(const Network *actor, const Network *critics, const Rows *obs, Rows noise,
                             const int64_t *samples, int64_t count, float *restrict log_probs) {
    forward(actor, actor->layer_count, obs, samples, count);
    memcpy(critics->features, actor->features, actor->observed * sizeof(Feature));
    gather(actor->actions, noise, samples, count);
    EACH_SAMPLE log_probs[s] = 0;
    int64_t column = 0;
    for (const Part *part = actor->parts; part < actor->parts + actor->part_count; part++)
        for (int64_t k = 0; k < part->size; k++, column++) EACH_SAMPLE {
            float error = actor->actions[column][s], log_stddev = limited(actor->features[part->log_stddevs + k][s]);
            float drawn = actor->features[part->first + k][s] + exponential(log_stddev) * error;
            float log_slope = 2 * (0.693147181f - fabsf(drawn) - logf(1 + exponential(-2 * fabsf(drawn))));
            critics->features[actor->observed + column][s] = hyperbolic_tangent(drawn);
            log_probs[s] -= error * error / 2 + log_stddev + HALF_LOG_TWO_PI + log_slope;
        }
    run_layers(critics, critics->layer_count, count);
}

static int64_t next_tile(int64_t *samples, int64_t first, int64_t end) {
    for (int64_t s = 0; s < TILE; s++) samples[s] = first + s;
    return tile_size(end - first);
}

/* Scale the weights of each unit before a normalisation to length 1. */
static void normalize_weights(const Network *network) {
    for (const Layer *layer = network->layers; layer + 1 < network->layers + network->layer_count; layer++)
        for (int64_t i = 0; layer[1].activation == NORMALIZED_RELU && i < layer->outputs; i++) {
            float *row = (float *)layer->weight + i * layer->inputs;
            Vector squares = {0};
            int64_t j = 0, size = layer->inputs;
            for (; j + LANES <= size; j += LANES) squares += *(Vector *)&row[j] * *(Vector *)&row[j];
            float total = sum_of((const float *)&squares, LANES);
            for (; j < size; j++) total += row[j] * row[j];
            float inverse = 1 / sqrtf(total);
            for (j = 0; j < size; j++) row[j] *= inverse;
        }
}

/* Each of the two updates takes the minibatch from sample `first` on, and writes its loss and its gradient's norm. */

static void update_critics(const SoftLearner *learner, int64_t first, float temperature, float *statistics) {
    const Network *actor = &learner->actor.network, *critics = &learner->critics.network;
    const Feature *values = two_values(critics->features, critics);
    const Feature *next_values = two_values(learner->target_critics.features, critics);
    Feature *of_values = two_values(learner->critics.feature_gradients, critics), log_probs;
    int64_t samples[TILE], end = first + learner->batch_size;
    float loss = 0, weight = 1.0f / learner->batch_size;
    clear_gradient(&learner->critics);
    for (; first < end; first += TILE) {
        int64_t count = next_tile(samples, first, end);
        criticise_policy(actor, &learner->target_critics, learner->next_obs, learner->next_noise, samples, count,
                         log_probs);
        forward(actor, 0, learner->obs, samples, count);
        memcpy(critics->features, actor->features, actor->observed * sizeof(Feature));
        gather(critics->features + actor->observed, learner->actions, samples, count);
        run_layers(critics, critics->layer_count, count);
        clear_feature_gradients(&learner->critics);
        for (int64_t s = 0; s < count; s++) {
            float soft_value = fminf(next_values[0][s], next_values[1][s]) - temperature * log_probs[s];
            float target = learner->rewards[first + s] + learner->discounts[first + s] * soft_value;
            for (int critic = 0; critic < 2; critic++) {
                float error = values[critic][s] - target;
                of_values[critic][s] = weight * error, loss += weight * error * error / 2;
            }
        }
        backward(&learner->critics, count, OF_WEIGHTS);
    }
    statistics[0] = loss, statistics[1] = adam_step(&learner->critics, loss);
    normalize_weights(critics);
    for (int64_t index = 0; index < learner->critics.parameter_count; index++) {
        Parameter own = learner->critics.parameters[index];
        float *restrict target = learner->target_parameters[index], rate = learner->target_rate;
        for (int64_t i = 0; i < own.size; i++) target[i] += rate * (own.values[i] - target[i]);
    }
}

static void update_actor(const SoftLearner *learner, int64_t first, float temperature, float *statistics) {
    const Network *actor = &learner->actor.network, *critics = &learner->critics.network;
    const Feature *values = two_values(critics->features, critics);
    Feature *of_values = two_values(learner->critics.feature_gradients, critics), log_probs;
    Feature *of_outputs = learner->actor.feature_gradients;
    int64_t samples[TILE], end = first + learner->batch_size;
    float loss = 0, entropy = 0, weight = 1.0f / learner->batch_size;
    clear_gradient(&learner->actor);
    for (; first < end; first += TILE) {
        int64_t count = next_tile(samples, first, end), column = 0;
        criticise_policy(actor, critics, learner->obs, learner->noise, samples, count, log_probs);
        clear_feature_gradients(&learner->critics);
        for (int64_t s = 0; s < count; s++) {
            int lower = values[1][s] < values[0][s];
            of_values[lower][s] = -weight;
            loss += weight * (temperature * log_probs[s] - values[lower][s]), entropy -= weight * log_probs[s];
        }
        backward(&learner->critics, count, OF_INPUTS);
        clear_feature_gradients(&learner->actor);
        for (const Part *part = actor->parts; part < actor->parts + actor->part_count; part++)
            for (int64_t k = 0; k < part->size; k++, column++)
                for (int64_t s = 0; s < count; s++) {
                    float action = critics->features[actor->observed + column][s];
                    float of_action = learner->critics.feature_gradients[actor->observed + column][s];
                    float of_drawn = of_action * (1 - action * action) + weight * temperature * 2 * action;
                    float log_stddev = actor->features[part->log_stddevs + k][s], own = limited(log_stddev);
                    float of_own = of_drawn * exponential(own) * actor->actions[column][s] - weight * temperature;
                    of_outputs[part->first + k][s] = of_drawn;
                    of_outputs[part->log_stddevs + k][s] = own == log_stddev ? of_own : 0;
                }
        backward(&learner->actor, count, OF_WEIGHTS);
    }
    statistics[0] = loss, statistics[1] = adam_step(&learner->actor, loss);
    learner->temperature.gradient[0] = entropy - learner->target_entropy;
    adam_step(&learner->temperature, 0);
}

/* Take `steps` updates, which follow `done` earlier ones. `statistics` is [steps, 4]: the critics', then the actor's.
   With a `policy_delay` of 0, the actor is held still. */
void EXPORTED(soft_update)(const SoftLearner *learner, int64_t done, int64_t steps, float *statistics) {
    for (int64_t step = 0; step < steps; step++, statistics += 4) {
        float temperature = expf(learner->temperature.parameters->values[0]);
        update_critics(learner, step * learner->batch_size, temperature, statistics);
        if (learner->policy_delay && (done + step + 1) % learner->policy_delay == 0)
            update_actor(learner, step * learner->batch_size, temperature, statistics + 2);
    }
}
