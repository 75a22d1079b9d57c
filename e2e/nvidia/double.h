// A double of NVIDIA's driver, for the lab. Its two GPUs are real character devices,
// /dev/nvidia0 and /dev/nvidia1, so the kernel decides who may open them and knows who
// has. Their memory is memfds. Tests steer it with files in CONTROL.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define GPUS 2
#define GPU_MEMORY (1ULL << 30)
#define NODE "/dev/nvidia%d"
#define UUID "GPU-00000000-0000-0000-0000-00000000000%d"
#define FIRST_BUS 0xa0
#define MEMFD "gpu%d-memory"
// Below /dev, because the provider's container has the host's.
#define CONTROL "/dev/nvidia-double/"
