/* Gradient clipping and Adam, as in learning/adam.py. */

/* Take one step, unless the loss or the gradient is not finite. Returns the gradient's norm before clipping. */
static float adam_step(const Trainable *model, float loss) {
    const Settings settings = model->settings;
    Vector squares = {0};
    for (const float *next = model->gradient; next < model->gradient + model->gradient_size; next += LANES)
        squares += *(const Vector *)next * *(const Vector *)next;
    float norm = sqrtf(sum_of((const float *)&squares, LANES));
    if (!isfinite(norm + loss)) return norm;

    float clip = settings.max_grad_norm ? fminf(settings.max_grad_norm / (norm + 1e-6f), 1) : 1;
    float eps = settings.adam_eps;
    float new_mean = 1 - settings.adam_beta1, old_square = settings.adam_beta2, new_square = 1 - settings.adam_beta2;
    for (const Parameter *each = model->parameters; each < model->parameters + model->parameter_count; each++) {
        double step = ++*each->step;
        float rate = settings.learning_rate / (1 - pow(settings.adam_beta1, step));
        float correction = 1 / sqrt(1 - pow(settings.adam_beta2, step));
        float *restrict values = each->values, *restrict mean = each->exp_avg, *restrict square = each->exp_avg_sq;
        const float *gradient = model->gradient + each->gradient;
        for (int64_t i = 0, size = each->size; i < size; i++) {
            float clipped = clip * gradient[i];
            mean[i] += new_mean * (clipped - mean[i]);
            square[i] = old_square * square[i] + new_square * clipped * clipped;
            values[i] -= rate * mean[i] / (sqrtf(square[i]) * correction + eps);
        }
    }
    return norm;
}

/* algo/schedules.py's `kl_adapted_lr`. */
static void adapt_learning_rate(Settings *settings, double divergence) {
    double threshold = settings->lr_schedule_kl_threshold;
    double factor = divergence < threshold / 2 ? 1.5 : divergence > 2 * threshold ? 1 / 1.5 : 1;
    settings->learning_rate =
        clamp(settings->learning_rate * factor, settings->lr_adaptive_min, settings->lr_adaptive_max);
}
