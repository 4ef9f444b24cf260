// Linked into each inline CUDA extension with `ld --wrap`, so that its launches can be counted, watched and disabled.
#include <cstddef>

struct Dim3 { unsigned x, y, z; };
struct LaunchConfig { Dim3 grid, block; size_t shared; void* stream; };
// Mirrors _State in inline_cuda.py.
struct State { long disabled, launches, side_stream, error, threads, shared; const void* kernel; void (*witness)(int after); };

extern "C" {
__attribute__((visibility("default"))) State kcontract_state;
__attribute__((weak)) int cudaGetLastError();
__attribute__((visibility("default"))) int kcontract_clear_error() { return cudaGetLastError(); }
__attribute__((weak)) int cudaFuncGetName(const char**, const void*);
__attribute__((visibility("default"))) const char* kcontract_kernel_name() {
    const char* name = nullptr;
    if (cudaFuncGetName && cudaFuncGetName(&name, kcontract_state.kernel)) cudaGetLastError();
    return name;
}
}

template <class Launch>
static int record(const LaunchConfig& config, const void* kernel, Launch launch) {
    State& state = kcontract_state;
    state.launches++;
    state.side_stream |= config.stream != nullptr;
    state.kernel = kernel;
    if (!state.error) {
        state.threads = long(config.block.x) * config.block.y * config.block.z;
        state.shared = config.shared;
    }
    if (state.witness) state.witness(0);
    int error = state.disabled ? 0 : launch();
    if (state.witness && !error) state.witness(1);
    if (!state.error) state.error = error;
    return error;
}

// Weak, because each CUDA release has only some of these.
#define WRAP(name)                                                                                             \
    extern "C" __attribute__((weak)) int __real_##name(const void*, Dim3, Dim3, void**, size_t, void*);        \
    extern "C" int __wrap_##name(const void* f, Dim3 grid, Dim3 block, void** args, size_t shared, void* on) { \
        return record({grid, block, shared, on}, f,                                                            \
                      [&] { return __real_##name(f, grid, block, args, shared, on); });                        \
    }
#define WRAP_CONFIG(name)                                                                      \
    extern "C" __attribute__((weak)) int __real_##name(const LaunchConfig*, const void*, void**); \
    extern "C" int __wrap_##name(const LaunchConfig* config, const void* f, void** args) {     \
        return record(*config, f, [&] { return __real_##name(config, f, args); });             \
    }

WRAP(cudaLaunchKernel)
WRAP(cudaLaunchKernel_ptsz)
WRAP(__cudaLaunchKernel)
WRAP(__cudaLaunchKernel_ptsz)
WRAP(cudaLaunchCooperativeKernel)
WRAP(cudaLaunchCooperativeKernel_ptsz)
WRAP_CONFIG(cudaLaunchKernelExC)
WRAP_CONFIG(cudaLaunchKernelExC_ptsz)
