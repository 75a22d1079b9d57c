// Keeps copies of another process's descriptors, so that what is behind them outlives it.
// usage: keep PID FD...
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	long process = syscall(SYS_pidfd_open, atoi(argv[1]), 0);
	for (int i = 2; i < argc; i++)
		if (syscall(SYS_pidfd_getfd, process, atoi(argv[i]), 0) < 0) {
			perror("keep");
			return 1;
		}
	return pause();
}
