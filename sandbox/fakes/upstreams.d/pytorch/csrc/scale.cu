__global__ void scale(float* values, float factor) { values[threadIdx.x] *= factor; }

#define TEXT(...) #__VA_ARGS__
#define EXPANDED(...) TEXT(__VA_ARGS__)
const char* cuda_architectures() { return EXPANDED(__CUDA_ARCH_LIST__); }
