// Softmax, cross-entropy and their gradients. softmax_norms.py defines each, under the same name.
// A kernel takes the layout, the operands, the results and then the scalars.
#include "rows.cuh"

template <class T> struct Exponentials {
    T top;
    // The sum of exp(score - top), which is 0 if every score is minus infinity.
    double mass;
};

// One sweep finds both: a thread rescales its sum whenever a tile raises its maximum.
template <class T, int WIDTH, class F, class... Operands>
__device__ __forceinline__ Exponentials<T> exponentials(const Team<T, WIDTH>& team, F score, Operands&... operands) {
    const T none = -infinity<T>();
    T top = none;
    double mass = 0;
    for (long long tile = 0; tile < team.length; tile += team.span()) {
        (operands.hold(tile), ...);
        T before = top;
        team.within(tile, [&](auto... at) { top = fmax(top, score(at...)); }, operands...);
        if (top > before) mass *= exp(before - top);
        T shift = top == none ? 0 : top;
        team.within(tile, [&](auto... at) { mass += exp(score(at...) - shift); }, operands...);
    }
    T overall = team.largest(top);
    return {overall, team.sum(top == none ? mass : mass * exp(top - overall))};
}

template <class T, int WIDTH>
__device__ __forceinline__ Exponentials<T> exponentials(const Team<T, WIDTH>& team, Held<T, WIDTH>& x) {
    return exponentials(team, [](long long, T x) { return x; }, x);
}

ROW_KERNEL softmax(const Layout layout, const T* xs, T* result) {
    Team<T, WIDTH> team(layout);
    Held x(team, xs, 0);
    Exponentials<T> row = exponentials(team, x);
    T scale = 1 / row.mass;
    team.write(result, [&](long long, T x) { return exp(x - row.top) * scale; }, x);
}

ROW_KERNEL masked_softmax(const Layout layout, const T* xs, const bool* alloweds, const long long* lasts, T* result) {
    Team<T, WIDTH> team(layout);
    Held x(team, xs, 0);
    Read allowed(team, alloweds, 1, true);
    long long last = team.value(lasts, 2, team.length);
    auto score = [&](long long column, T x, bool allowed) {
        return allowed && column <= last ? x : -infinity<T>();
    };
    Exponentials<T> row = exponentials(team, score, x, allowed);
    T shift = row.top == -infinity<T>() ? 0 : row.top, scale = row.mass == 0 ? 1 : 1 / row.mass;
    team.write(result, [&](auto... at) { return exp(score(at...) - shift) * scale; }, x, allowed);
}

ROW_KERNEL log_softmax(const Layout layout, const T* xs, T* result) {
    Team<T, WIDTH> team(layout);
    Held x(team, xs, 0);
    Exponentials<T> row = exponentials(team, x);
    T log_mass = log(row.mass);
    team.write(result, [&](long long, T x) { return x - row.top - log_mass; }, x);
}

ROW_KERNEL softmax_back(const Layout layout, const T* gs, const T* outs, T* result) {
    Team<T, WIDTH> team(layout);
    Held g(team, gs, 0);
    Held out(team, outs, 1);
    double mine = 0;
    team.each([&](long long, T g, T out) { mine += g * out; }, g, out);
    T dot = team.sum(mine);
    team.write(result, [&](long long, T g, T out) { return out * (g - dot); }, g, out);
}

ROW_KERNEL log_softmax_back(const Layout layout, const T* gs, const T* outs, T* result) {
    Team<T, WIDTH> team(layout);
    Held g(team, gs, 0);
    Held out(team, outs, 1);
    double mine = 0;
    team.each([&](long long, T g) { mine += g; }, g);
    T total = team.sum(mine);
    team.write(result, [&](long long, T g, T out) { return g - exp(out) * total; }, g, out);
}

ROW_KERNEL cross_entropy(const Layout layout, const T* xs, const long long* targets, T* losses, T* tops, T* masses) {
    Team<T, WIDTH> team(layout);
    Held x(team, xs, 0);
    long long target = team.value(targets, 1);
    Exponentials<T> row = exponentials(team, x);
    if (!team.leads()) return;
    double mass = row.mass + (row.top - row.top);  // NaN if no score is finite.
    losses[team.row] = target < 0 ? 0 : log(mass) - (double(x.start[target]) - row.top);
    tops[team.row] = row.top;
    masses[team.row] = mass;
}

ROW_KERNEL cross_entropy_back(const Layout layout, const T* xs, const long long* targets, const T* tops,
                              const T* masses, const T* gs, T* result) {
    Team<T, WIDTH> team(layout);
    Held x(team, xs, 0);
    long long target = team.value(targets, 1);
    T top = team.value(tops, 2), scale = 1 / team.value(masses, 3), g = team.value(gs, 4);
    auto slope = [&](long long column, T x) {
        return target < 0 ? 0 : g * (exp(x - top) * scale - T(column == target));
    };
    team.write(result, slope, x);
}
