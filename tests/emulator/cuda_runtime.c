/* The CUDA calls that CuTe DSL's host code makes. A kernel's handle is its name, and a launch goes to Python. */
#include <string.h>

int (*on_launch)(void *config, const char *kernel, void **arguments);

int cuda_dialect_init_library_once(long *state, int (*init)(void **), int (*load)(void **, int), void *on_error) {
  void *library = 0;
  return (*state)++ ? 0 : init(&library) || load(&library, 0);
}
void cuda_dialect_unload_library_once(long *state) {}
const char *cuda_dialect_get_error_name(int code) { return "the emulated launch failed"; }

int _cudaLibraryLoadData() { return 0; }
int _cudaFuncSetAttribute() { return 0; }
int _cudaKernelSetAttributeForDevice() { return 0; }
int _cudaGetDevice(int *device) { return *device = 0; }
int _cuKernelGetAttribute(int *value) { return *value = 0; }
int _cudaDeviceGetAttribute(int *shared_bytes) { return !(*shared_bytes = 227 * 1024); }
int _cudaLibraryGetKernel(char **kernel, void *library, const char *name) { return !(*kernel = strdup(name)); }
int _cudaLaunchKernelEx(void *config, const char *kernel, void **arguments) {
  return on_launch(config, kernel, arguments);
}
