/* Wine 8 lacks this library, from which Rust's extensions (tokenizers, safetensors) take random bytes. */
unsigned char __stdcall SystemFunction036(void *data, unsigned long size); /* RtlGenRandom */

__declspec(dllexport) int ProcessPrng(void *data, unsigned long long size) { return SystemFunction036(data, size) != 0; }
