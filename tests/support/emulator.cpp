// Runs a grid: one block after another, with a user-level thread for each CUDA thread.
//
// This file is never instrumented. So ThreadSanitizer sees only the kernel's own accesses, and only
// the orderings that CUDA promises: barriers and __syncwarp order memory, and shuffles don't.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define EMULATOR_RUNTIME
#include "emulator.h"

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
void* emulator_shared;
void* __tsan_get_current_fiber();
void* __tsan_create_fiber(unsigned);
void __tsan_switch_to_fiber(void*, unsigned);
void __tsan_acquire(void*);
void __tsan_release(void*);
}

#ifdef RACES
#define TSAN(call) call
#else
#define TSAN(call)
#endif

namespace {

enum State { READY, AT_BARRIER, IN_WARP, DONE };

struct Thread {
    void* resume[5];
    void* fiber;
    char* stack;
    dim3 index;
    State state;
    WarpOp kind;
    unsigned mask;
    int from, line;
    unsigned long long value, result;
};

constexpr int STACK = 256 * 1024 + 320;  // Stacks a power of two apart would share cache sets.
constexpr unsigned NO_ORDERING = 1;

Thread threads[1024], scheduler, *current;
int count;
void (*entry)(void**);
void** arguments;
const char* fault;
// What ThreadSanitizer's orderings hang on. Successive barriers take turns, so that a thread that
// has reached the next one passes nothing to a thread that is still leaving this one.
char started, finished, barriers[2], fences[1024][2];
int phase;

__attribute__((noipa)) void jump(Thread* to) { __builtin_longjmp(to->resume, 1); }

__attribute__((noipa)) void switch_to(Thread* to) {
    Thread* self = current;
    if (__builtin_setjmp(self->resume)) return;
    current = to;
    TSAN(__tsan_switch_to_fiber(to->fiber, NO_ORDERING));
    if (to->stack || to == &scheduler) jump(to);
    static ucontext_t first;
    getcontext(&first);
    first.uc_stack = {to->stack = (char*)malloc(STACK), 0, STACK};
    makecontext(&first, [] {
        for (;;) {
            TSAN(__tsan_acquire(&started));
            entry(arguments);
            TSAN(__tsan_release(&finished));
            current->state = DONE;
            switch_to(&scheduler);
        }
    }, 0);
    setcontext(&first);
}

void fail(const char* why) {
    fault = why;
    switch_to(&scheduler);
}

// Lets the lanes that meet with this one go on, if all of them have come or have returned.
bool release_warp(int rank) {
    Thread *warp = threads + (rank & ~31), &self = threads[rank];
    int lanes = count - (rank & ~31) < 32 ? count - (rank & ~31) : 32;
    unsigned here = 0, ballot = 0;
    for (int l = 0; l < lanes; l++) {
        if (!(self.mask >> l & 1) || warp[l].state == DONE) continue;
        if (warp[l].state != IN_WARP || warp[l].mask != self.mask || warp[l].kind != self.kind) return false;
        here |= 1u << l;
        ballot |= unsigned(warp[l].value != 0) << l;
    }
    for (int l = 0; l < lanes; l++) {
        if (!(here >> l & 1)) continue;
        // What comes from a lane that takes no part is undefined. As a float, this is NaN.
        unsigned long long value = here >> warp[l].from & 1 ? warp[warp[l].from].value : ~0ull;
        warp[l].result = self.kind == BALLOT ? ballot : value;
        warp[l].state = READY;
    }
    return true;
}

void release_block() {
    int votes = 0;
    for (int t = 0; t < count; t++) {
        if (threads[t].state != AT_BARRIER || threads[t].line != threads[0].line)
            fault = "the threads of a block wait at different places, or some have returned";
        votes += threads[t].value != 0;
    }
    for (int t = 0; t < count; t++) threads[t].state = READY, threads[t].result = votes;
    phase ^= 1;
}

void run_block() {
    TSAN(__tsan_release(&started));
    for (int t = 0; t < count; t++) threads[t].state = READY;
    for (int done = 0; !fault;) {
        for (int t = count; t-- && !fault;) {
            if (threads[t].state != READY) continue;
            threadIdx = threads[t].index;
            switch_to(threads + t);
            done += threads[t].state == DONE;
        }
        if (fault || done == count) break;
        bool moved = false;
        for (int t = 0; t < count; t++) moved |= threads[t].state == IN_WARP && release_warp(t);
        if (!moved) release_block();
    }
    TSAN(__tsan_acquire(&finished));
}

}  // namespace

int emulator_barrier(int line, bool vote) {
    [[maybe_unused]] char* order = barriers + phase;
    TSAN(__tsan_release(order));
    current->state = AT_BARRIER, current->line = line, current->value = vote;
    switch_to(&scheduler);
    TSAN(__tsan_acquire(order));
    return current->result;
}

unsigned long long emulator_warp(WarpOp kind, unsigned mask, unsigned long long value, int from) {
    static unsigned char turns[1024];
    int rank = current - threads;
    if (!(mask >> rank % 32 & 1)) fail("a lane is not in the mask that it passes");
    [[maybe_unused]] char* order = fences[(rank & ~31) + __builtin_ctz(mask)] + turns[rank] % 2;
    turns[rank] += kind == FENCE;
    TSAN(if (kind == FENCE) __tsan_release(order));
    current->state = IN_WARP, current->kind = kind, current->mask = mask;
    current->value = value, current->from = from & 31;
    switch_to(&scheduler);
    TSAN(if (kind == FENCE) __tsan_acquire(order));
    return current->result;
}

// `shape` is the grid, the block, and the bytes of dynamic shared memory. Returns a fault, or null.
extern "C" const char* emulator_launch(void (*kernel)(void**), void** args, const unsigned* shape) {
    entry = kernel, arguments = args, fault = nullptr, current = &scheduler;
    gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], shape[5]};
    count = blockDim.x * blockDim.y * blockDim.z;
    TSAN(scheduler.fiber = __tsan_get_current_fiber());
    for (unsigned t = 0; t < count; t++) {
        threads[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
        TSAN(threads[t].fiber = __tsan_create_fiber(0));
    }
    emulator_shared = malloc(shape[6]);
    // Blocks and threads run last to first, which shows up a kernel that counts on a loop's order.
    for (blockIdx.z = gridDim.z; blockIdx.z-- && !fault;)
        for (blockIdx.y = gridDim.y; blockIdx.y-- && !fault;)
            for (blockIdx.x = gridDim.x; blockIdx.x-- && !fault;) {
                memset(emulator_shared, 0xFF, shape[6]);
                run_block();
            }
    free(emulator_shared);
    for (int t = 0; fault && t < count; t++) free(threads[t].stack), threads[t] = {};
    return fault;
}

// g++ calls these where a GPU would fault, or where NVRTC may assume that nothing happens.
#define UNDEFINED(check, why) extern "C" void __ubsan_handle_##check##_abort() { fail(why); }
UNDEFINED(type_mismatch_v1, "misaligned address")
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")
UNDEFINED(divrem_overflow, "integer division by zero, or overflow")
UNDEFINED(shift_out_of_bounds, "shift by too many bits")
UNDEFINED(out_of_bounds, "index outside an array")

// A sanitizer has to start with its process. This one reads a launch from its input, gives each
// region of memory an allocation of its own, and writes the regions back.
int main(int, char** argv) {
    fputs("!", stdout), fflush(stdout);
    auto number = [] { long n = 0; fread(&n, sizeof n, 1, stdin); return n; };
    auto bytes = [](long skip, long n) {
        char* at = (char*)malloc(skip + n) + skip;
        fread(at, 1, n, stdin);
        return at;
    };
    static char* regions[4096];
    static long sizes[4096];
    static void *args[4096], *pointers[4096];
    unsigned shape[7];
    for (unsigned& n : shape) n = number();
    long total = number();
    for (long k = 0; k < total; k++) {
        long skip = number();
        regions[k] = bytes(skip, sizes[k] = number());
    }
    for (long k = 0, n = number(); k < n; k++) {
        long region = number(), size = number();
        if (region >= 0) pointers[k] = regions[region] + size;
        args[k] = region < 0 ? (void*)bytes(0, size) : pointers + k;
    }
    void* library = dlopen(argv[1], RTLD_NOW);
    const char* why = library ? emulator_launch((void (*)(void**))dlsym(library, argv[2]), args, shape) : dlerror();
    if (why) return fputs(why, stderr), 1;
    for (long k = 0; k < total; k++) fwrite(regions[k], 1, sizes[k], stdout);
}
