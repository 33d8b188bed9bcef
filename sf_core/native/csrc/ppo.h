/* PPO's update, as in learning/ppo.py. algo/ppo.py gives the loss, whose gradient is worked out by hand here. */

#define LOG_RATIO_LIMIT 2.99573227f

/* Of a minibatch's valid samples: the weight of each in a mean, and what standardises their advantages. */
typedef struct {
    float weight, mean, deviation;
} Minibatch;

/* Compare the tile's policy with the one that acted, as distributions.h describes. */
static void compare_policies(const Learner *learner, Comparison *sums, const int64_t *samples, int64_t count) {
    const Network *network = &learner->model.network;
    Feature *features = network->features, *gradients = learner->model.feature_gradients;
    Feature *old = learner->old_parameters, *action = network->actions;
    Feature *allowed = learner->rows.mask.data ? network->mask : NULL;
    gather(old, learner->rows.action_parameters, samples, count);
    gather(action, learner->rows.actions, samples, count);
    if (allowed) gather(allowed, learner->rows.mask, samples, count);

    for (const Part *part = network->parts; part < network->parts + network->part_count; part++) {
        int64_t size = part->size, first = part->first, second = part->log_stddevs;
        if (part->continuous) {
            for (int64_t k = 0; k < size; k++)
                compare_gaussians(sums, features[first + k], features[second + k], old[k], old[size + k],
                                  gradients[first + k], gradients[second + k], *action++, count);
            old += 2 * size;
        } else {
            log_softmax(features + first, allowed, size, count);
            log_softmax(old, allowed, size, count);
            compare_choices(sums, features + first, old, gradients + first, *action++, size, count);
            old += size;
            if (allowed) allowed += size;
        }
    }
}

/* Complete the gradient of the policy's outputs, given that of each log-probability. The padding's becomes zero. */
static void add_policy_gradient(const Learner *learner, const float *of_log_prob, const float *weights, int64_t count) {
    const Network *network = &learner->model.network;
    const Feature *slope = learner->old_parameters;
    for (const Part *part = network->parts; part < network->parts + network->part_count; part++)
        for (int64_t k = 0; k < part->size * (1 + part->continuous); k++, slope++) {
            int64_t feature = k < part->size ? part->first + k : part->log_stddevs + k - part->size;
            float *restrict gradient = learner->model.feature_gradients[feature];
            EACH_SAMPLE gradient[s] = weights[s] ? weights[s] * (gradient[s] + of_log_prob[s] * (*slope)[s]) : 0;
        }
}

/* Add a tile's share to the gradient and to the statistics. */
static void learn_from_tile(const Learner *learner, Minibatch minibatch, const int64_t *samples, int64_t count,
                            float *statistics) {
    const Network *network = &learner->model.network;
    const Settings settings = learner->model.settings;
    forward(network, network->layer_count, learner->rows.obs, samples, count);
    memset(learner->model.feature_gradients + network->observed, 0,
           (network->feature_count - network->observed) * sizeof(Feature));
    Comparison policy = {.entropy_weight = -settings.exploration_loss_coeff,
                         .divergence_weight = settings.kl_loss_coeff};
    compare_policies(learner, &policy, samples, count);

    Feature advantages = {0}, old_values = {0}, returns = {0}, weights = {0}, of_log_prob, terms[GRAD_NORM];
    for (int64_t s = 0; s < count; s++) {
        advantages[s] = learner->advantages[samples[s]], old_values[s] = learner->values[samples[s]];
        returns[s] = learner->returns[samples[s]], weights[s] = minibatch.weight;
    }
    const float *values = network->features[network->value];
    float *restrict of_value = learner->model.feature_gradients[network->value];
    float highest = 1 + settings.ppo_clip_ratio, lowest = 1 / highest;
    float value_clip = settings.ppo_clip_value, value_weight = settings.value_loss_coeff;
    EACH_SAMPLE {
        float log_ratio = clamp(policy.log_ratio[s], -LOG_RATIO_LIMIT, LOG_RATIO_LIMIT), ratio = exponential(log_ratio);
        float advantage = (advantages[s] - minibatch.mean) / minibatch.deviation;
        float gain = ratio * advantage, clipped_gain = clamp(ratio, lowest, highest) * advantage;
        of_log_prob[s] = ((gain > clipped_gain) | (log_ratio != policy.log_ratio[s])) ? 0 : -gain;

        float change = values[s] - old_values[s], error = values[s] - returns[s];
        float clipped_error = old_values[s] + clamp(change, -value_clip, value_clip) - returns[s];
        int is_held = (fabsf(change) > value_clip) & (fabsf(clipped_error) > fabsf(error));
        of_value[s] = (is_held | !weights[s]) ? 0 : weights[s] * 2 * value_weight * error;

        terms[POLICY_LOSS][s] = gain > clipped_gain ? -clipped_gain : -gain;
        terms[VALUE_LOSS][s] = value_weight * (is_held ? clipped_error * clipped_error : error * error);
        terms[EXPLORATION_LOSS][s] = policy.entropy_weight * policy.entropy[s];
        terms[KL_LOSS][s] = policy.divergence_weight * policy.divergence[s];
        terms[LOSS][s] = terms[POLICY_LOSS][s] + terms[VALUE_LOSS][s] + terms[EXPLORATION_LOSS][s] + terms[KL_LOSS][s];
        terms[ENTROPY][s] = policy.entropy[s], terms[KL_DIVERGENCE][s] = policy.divergence[s];
        terms[VALUE][s] = values[s], terms[VALUE_DELTA][s] = fabsf(change);
        terms[RATIO_MEAN][s] = fabsf(ratio - 1), terms[FRACTION_CLIPPED][s] = (ratio > highest) | (ratio < lowest);
    }
    for (int term = 0; term < GRAD_NORM; term++) {
        for (int64_t s = count; s < whole_vectors(count); s++) terms[term][s] = 0;
        statistics[term] += minibatch.weight * sum_of(terms[term], whole_vectors(count));
    }
    add_policy_gradient(learner, of_log_prob, weights, count);
    backward(&learner->model, count, OF_WEIGHTS);
}

/* Take one optimiser step. It drops the invalid ones from `samples`. */
static void learn_from_minibatch(const Learner *learner, int64_t *samples, float *statistics) {
    int64_t count = 0;
    double total = 0, squares = 0;
    for (int64_t i = 0; i < learner->batch_size; i++)
        if (learner->rows.valid[samples[i]]) total += learner->advantages[samples[count++] = samples[i]];
    double mean = total / fmax(count, 1);
    for (int64_t i = 0; i < count; i++) squares += pow(learner->advantages[samples[i]] - mean, 2);
    Minibatch minibatch = {1 / fmax(count, 1), mean,
                           fmax(sqrt(squares / fmax(count - 1, 1)), learner->model.settings.advantage_floor)};

    memset(learner->model.gradient, 0, learner->model.gradient_size * sizeof(float));
    memset(statistics, 0, STATISTICS * sizeof(float));
    for (int64_t first = 0; first < count; first += TILE)
        learn_from_tile(learner, minibatch, samples + first, tile_size(count - first), statistics);
    statistics[GRAD_NORM] = adam_step(&learner->model, statistics[LOSS]);
}

/* Take `steps` steps of an update, from its step `first` on. `order` is [steps, batch_size], and is overwritten.
   `statistics` is [steps, STATISTICS]. */
void EXPORTED(update)(Learner *learner, int64_t *order, int64_t first, int64_t steps, float *statistics) {
    const Trajectories *rows = &learner->rows;
    for (int64_t field = 0; !first && field < learner->model.network.field_count; field++)
        update_normalizer(&learner->model.network.normalizers[field], rows->obs[field], NULL, rows->steps * rows->width,
                          learner->sums);
    for (int64_t step = first; step < first + steps; step++, order += learner->batch_size, statistics += STATISTICS) {
        if (!step || (learner->model.settings.recompute_values && step % learner->minibatches == 0))
            compute_targets(learner, !step);
        learn_from_minibatch(learner, order, statistics);
        learner->divergence_sum += statistics[KL_DIVERGENCE];
        if (learner->adaptation_period && (step + 1) % learner->adaptation_period == 0) {
            adapt_learning_rate(&learner->model.settings, learner->divergence_sum / learner->adaptation_period);
            learner->divergence_sum = 0;
        }
    }
}
