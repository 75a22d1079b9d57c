// Writes to a pod's leased RDMA region and reads it back, once a second, with nothing
// but libibverbs and the lease directory.
//
//     cc -o rdma-example rdma.c -libverbs
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/un.h>
#include <unistd.h>

#define BLOCK 4096
#define PSN 1

// value returns the text after a key of one of binding.json's objects. Use a JSON library in earnest.
static const char *value(const char *json, const char *object, const char *key)
{
	char quoted[32];
	for (const char **name = (const char *[]){object, key, NULL}; *name; name++) {
		snprintf(quoted, sizeof quoted, "\"%s\":", *name);
		if (!(json = strstr(json, quoted)))
			errx(1, "binding.json has no %s.%s", object, key);
		json += strlen(quoted);
	}
	return json + strspn(json, " \"");
}

static uint64_t number(const char *json, const char *object, const char *key) { return strtoull(value(json, object, key), NULL, 10); }

static char *string(const char *json, const char *object, const char *key)
{
	const char *start = value(json, object, key);
	return strndup(start, strcspn(start, "\""));
}

static struct ibv_context *open_device(const char *name)
{
	for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			return ibv_open_device(*device);
	errx(1, "there is no RDMA device %s", name);
}

// bind_lease has the provider connect its queue pair to ours. It is the only word with the agent.
static void bind_lease(const char *json, struct ibv_qp *qp, const struct ibv_port_attr *port)
{
	char answer[1024] = "";
	struct sockaddr_un address = {AF_UNIX, "lease.sock"};
	int agent = socket(AF_UNIX, SOCK_STREAM, 0);
	if (connect(agent, (struct sockaddr *)&address, sizeof address))
		err(1, "lease.sock");
	dprintf(agent, "{\"bind\": {\"qpNum\": %u, \"psn\": %d, \"gid\": \"%s\", \"lid\": %u, \"mtu\": %d}}\n",
		qp->qp_num, PSN, string(json, "local", "gid"), port->lid, 128 << port->active_mtu);
	FILE *answers = fdopen(agent, "r");
	if (!fgets(answer, sizeof answer, answers) || !strstr(answer, "\"status\":0"))
		errx(1, "the agent says: %s", answer);
	fclose(answers);
}

static void modify(struct ibv_qp *qp, struct ibv_qp_attr attr, int mask)
{
	if ((errno = ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask)))
		err(1, "ibv_modify_qp");
}

static void connect_region(const char *json, struct ibv_qp *qp)
{
	struct ibv_port_attr port;
	struct ibv_ah_attr path = {
		.port_num = number(json, "local", "port"), .dlid = number(json, "remote", "lid"),
		.is_global = 1, .grh = {.sgid_index = number(json, "local", "gidIndex"), .hop_limit = 64},
	};
	if ((errno = ibv_query_port(qp->context, path.port_num, &port)) || inet_pton(AF_INET6, string(json, "remote", "gid"), &path.grh.dgid) != 1)
		err(1, "find the way to the provider");
	modify(qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = path.port_num}, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	bind_lease(json, qp, &port);

	enum ibv_mtu mtu = port.active_mtu;
	while (128u << mtu > number(json, "remote", "mtu"))
		mtu--;
	modify(qp, (struct ibv_qp_attr){
		.qp_state = IBV_QPS_RTR, .ah_attr = path, .path_mtu = mtu, .min_rnr_timer = 12,
		.dest_qp_num = number(json, "remote", "qpNum"), .rq_psn = number(json, "remote", "psn"),
	}, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	// With a retry_cnt of 7, soft-RoCE would never report that the lease has ended.
	modify(qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTS, .sq_psn = PSN, .timeout = 18, .retry_cnt = 6, .rnr_retry = 6, .max_rd_atomic = 1},
	       IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

// transfer moves one block to or from the start of the region. It returns NULL, or what went wrong.
static const char *transfer(const char *json, struct ibv_qp *qp, struct ibv_mr *mr, enum ibv_wr_opcode opcode, char *block)
{
	struct ibv_sge sge = {(uintptr_t)block, BLOCK, mr->lkey};
	struct ibv_send_wr *bad, request = {
		.opcode = opcode, .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = {number(json, "rdma", "remoteAddr"), number(json, "rdma", "rkey")},
	};
	struct ibv_wc done;
	int count, error = ibv_post_send(qp, &request, &bad);
	if (error)
		return strerror(error);
	while (!(count = ibv_poll_cq(qp->send_cq, 1, &done)))
		usleep(1000);
	return count < 0 ? "cannot poll" : done.status ? ibv_wc_status_str(done.status) : NULL;
}

int main(void)
{
	static char json[1 << 16], blocks[2][BLOCK];
	char *dirs = getenv("FABRICBIOS_RDMA_DIRS");
	if (!dirs)
		errx(1, "no region: run this in a container that has fabricbios.io/rdma among its limits");
	if (chdir(strsep(&dirs, ":")) || read(open("binding.json", O_RDONLY), json, sizeof json - 1) < 0)
		err(1, "read binding.json");

	struct ibv_context *device = open_device(string(json, "local", "device"));
	struct ibv_pd *pd = device ? ibv_alloc_pd(device) : NULL;
	struct ibv_mr *mr = pd ? ibv_reg_mr(pd, blocks, sizeof blocks, IBV_ACCESS_LOCAL_WRITE) : NULL;
	struct ibv_cq *cq = mr ? ibv_create_cq(device, 1, NULL, NULL, 0) : NULL;
	struct ibv_qp_init_attr kind = {.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = {.max_send_wr = 1, .max_send_sge = 1}};
	struct ibv_qp *qp = cq ? ibv_create_qp(pd, &kind) : NULL;
	if (!qp)
		err(1, "make a queue pair");
	connect_region(json, qp);

	setlinebuf(stdout);
	const char *failure = transfer(json, qp, mr, IBV_WR_RDMA_READ, blocks[1]);
	printf("found %s\n", failure ? failure : memcmp(blocks[0], blocks[1], BLOCK) ? "data" : "zeros");
	for (unsigned round = 1;; round++, sleep(1)) {
		snprintf(blocks[0], BLOCK, "round %u", round);
		if ((failure = transfer(json, qp, mr, IBV_WR_RDMA_WRITE, blocks[0])))
			printf("FAILED %u: WRITE: %s\n", round, failure);
		else if ((failure = transfer(json, qp, mr, IBV_WR_RDMA_READ, blocks[1])) || memcmp(blocks[0], blocks[1], BLOCK))
			printf("FAILED %u: READ: %s\n", round, failure ? failure : "other bytes than were written");
		else
			printf("ok %u: RDMA WRITE and READ of 4 KiB\n", round);
	}
}
