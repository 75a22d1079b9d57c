// Maps a pod's leased slice of CXL memory, and stores to it and loads from it once a
// second. It goes on after a SIGBUS, to show that access stays cut off.
//
//     cc -o cxl-example cxl.c
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define STRIDE (4096 / sizeof(uint64_t))

static sigjmp_buf retry;

static void on_sigbus(int signal) { siglongjmp(retry, signal); }

int main(void)
{
	static char json[1 << 16], path[64];
	static size_t length;
	char *dirs = getenv("FABRICBIOS_CXL_DIRS");
	if (!dirs)
		errx(1, "no slice: run this in a container that has fabricbios.io/cxl among its limits");
	if (chdir(strsep(&dirs, ":")) || read(open("binding.json", O_RDONLY), json, sizeof json - 1) < 0)
		err(1, "read binding.json");
	// Use a JSON library in earnest.
	if (sscanf(strstr(json, "\"path\"") ?: "", "\"path\": \"%63[^\"]", path) != 1 || sscanf(strstr(json, "\"length\"") ?: "", "\"length\": %zu", &length) != 1)
		errx(1, "binding.json has no path or no length");

	int device = open(path, O_RDWR);
	volatile uint64_t *words = device < 0 ? MAP_FAILED : mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, device, 0);
	if (words == MAP_FAILED)
		err(1, "map %s", path);
	size_t count = length / sizeof *words, dirty = 0;
	for (size_t i = 0; i < count; i++)
		dirty += words[i] != 0;
	setlinebuf(stdout);
	printf("found %s in %zu MiB\n", dirty ? "data" : "zeros", length >> 20);

	signal(SIGBUS, on_sigbus);
	for (volatile uint64_t round = 1;; round++, sleep(1)) {
		if (sigsetjmp(retry, 1)) {
			int again = open(path, O_RDWR);
			printf("FAILED %lu: SIGBUS; open %s: %s\n", round, path, again < 0 ? strerror(errno) : "allowed");
			close(again);
			continue;
		}
		for (size_t i = 0; i < count; i += STRIDE)
			words[i] = round;
		for (size_t i = 0; i < count; i += STRIDE)
			if (words[i] != round)
				errx(1, "word %zu is not what was stored", i);
		printf("ok %lu: a store and a load on each page\n", round);
	}
}
