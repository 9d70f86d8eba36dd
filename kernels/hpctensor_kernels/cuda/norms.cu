// Layer and RMS norm and their gradient. softmax_norms.py defines each, under the same name.
// A kernel takes the layout, the operands, the results and then the scalars.
#include "rows.cuh"

// Normalise a row about a mean, and return its mean square about that.
template <class T, int WIDTH>
__device__ __forceinline__ double normalise(const Team<T, WIDTH>& team, Held<T, WIDTH>& x, T mean, const T* weights,
                                            const T* biases, double eps, T* result) {
    double squares = 0;
    team.each([&](long long, T x) { squares = fma(double(x - mean), double(x - mean), squares); }, x);
    double variance = team.sum(squares) / team.layout.length;
    T scale = 1 / sqrt(variance + eps);
    // Adding minus zero changes nothing, not even a zero's sign.
    Read weight(team, weights, 1, T(1)), bias(team, biases, 2, T(-0.0));
    auto value = [&](long long, T x, T weight, T bias) { return fma((x - mean) * scale, weight, bias); };
    team.write(result, value, x, weight, bias);
    return variance;
}

ROW_KERNEL layer_norm(const Layout layout, const T* xs, const T* weights, const T* biases, T* result,
                      double* variances, T* means, double eps) {
    Team<T, WIDTH> team(layout);
    Held x(team, xs, 0);
    double mine = 0;
    team.each([&](long long, T x) { mine += x; }, x);
    T mean = team.sum(mine) / layout.length;
    double variance = normalise(team, x, mean, weights, biases, eps, result);
    if (team.leads()) variances[team.row] = variance, means[team.row] = mean;
}

ROW_KERNEL rms_norm(const Layout layout, const T* xs, const T* weights, T* result, double* variances, double eps) {
    Team<T, WIDTH> team(layout);
    Held x(team, xs, 0);
    double variance = normalise<T, WIDTH>(team, x, 0, weights, nullptr, eps, result);
    if (team.leads()) variances[team.row] = variance;
}

ROW_KERNEL norm_back(const Layout layout, const T* gs, const T* xs, const double* variances, const T* means,
                     const T* weights, T* result, double eps) {
    Team<T, WIDTH> team(layout);
    Held g(team, gs, 0);
    Held x(team, xs, 1);
    Read weight(team, weights, 4, T(1));
    T mean = team.value(means, 3), scale = 1 / sqrt(team.value(variances, 2) + eps);
    double plain = 0, tilted = 0;
    auto add = [&](long long, T g, T x, T weight) {
        plain += g * weight;
        tilted += g * weight * ((x - mean) * scale);
    };
    team.each(add, g, x, weight);
    T tilt = team.sum(tilted) / layout.length, shift = means ? team.sum(plain) / layout.length : 0;
    auto slope = [&](long long, T g, T x, T weight) {
        return (g * weight - shift - (x - mean) * scale * tilt) * scale;
    };
    team.write(result, slope, g, x, weight);
}
