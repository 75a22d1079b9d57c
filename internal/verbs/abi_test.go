package verbs

import (
	"fmt"
	"reflect"
	"testing"

	"fabricbios.io/fabricbios/internal/check"
)

func TestMirrorsMatchTheHeader(t *testing.T) {
	facts := map[string]uintptr{
		"IBV_ACCESS_LOCAL_WRITE": accessLocalWrite, "IBV_ACCESS_REMOTE_WRITE": accessRemoteWrite, "IBV_ACCESS_REMOTE_READ": accessRemoteRead,
		"IBV_QPT_RC": qpTypeRC, "IBV_QPS_RESET": stateReset, "IBV_QPS_INIT": stateInit, "IBV_QPS_RTR": stateRTR, "IBV_QPS_RTS": stateRTS,
		"IBV_QP_STATE": attrState, "IBV_QP_ACCESS_FLAGS": attrAccessFlags, "IBV_QP_PKEY_INDEX": attrPKeyIndex, "IBV_QP_PORT": attrPort,
		"IBV_QP_AV": attrAV, "IBV_QP_PATH_MTU": attrPathMTU, "IBV_QP_TIMEOUT": attrTimeout, "IBV_QP_RETRY_CNT": attrRetryCount,
		"IBV_QP_RNR_RETRY": attrRNRRetry, "IBV_QP_RQ_PSN": attrRQPSN, "IBV_QP_MAX_QP_RD_ATOMIC": attrMaxRdAtomic,
		"IBV_QP_MIN_RNR_TIMER": attrMinRNRTimer, "IBV_QP_SQ_PSN": attrSQPSN, "IBV_QP_MAX_DEST_RD_ATOMIC": attrMaxDestRdAtomic,
		"IBV_QP_DEST_QPN": attrDestQPNum, "IBV_WR_RDMA_WRITE": opRDMAWrite, "IBV_WR_RDMA_READ": opRDMARead,
		"IBV_MTU_256": 8 - mtuShift, "IBV_MTU_4096": 12 - mtuShift, "IBV_WC_SUCCESS": 0,
		"IBV_LINK_LAYER_INFINIBAND": linkInfiniBand, "IBV_QPF_GRH_REQUIRED": portNeedsGRH,
	}
	// Go allocates these, so they must be whole. The port's attributes may be fewer than C's: the
	// exported ibv_query_port fills only those of the first release, which end before port_cap_flags2.
	whole := map[string]any{"ibv_qp_init_attr": ibvQPInitAttr{}, "ibv_qp_attr": ibvQPAttr{}, "ibv_sge": ibvSGE{}, "ibv_send_wr": ibvSendWR{}, "ibv_wc": ibvWC{}}
	partial := map[string]any{"ibv_context": ibvContext{}, "ibv_mr": ibvMR{}, "ibv_qp": ibvQP{}, "ibv_port_attr": ibvPortAttr{}}
	facts[fmt.Sprintf("offsetof(struct ibv_port_attr, port_cap_flags2) <= %d", reflect.TypeFor[ibvPortAttr]().Size())] = 1

	for name, mirror := range whole {
		facts["sizeof(struct "+name+")"], partial[name] = reflect.TypeOf(mirror).Size(), mirror
	}
	for name, mirror := range partial {
		for field := range reflect.TypeOf(mirror).Fields() {
			if member := field.Tag.Get("c"); member != "" {
				facts[fmt.Sprintf("offsetof(struct %s, %s)", name, member)] = field.Offset
				facts[fmt.Sprintf("sizeof(((struct %s *)0)->%s)", name, member)] = field.Type.Size()
			}
		}
	}
	check.Header(t, "infiniband/verbs.h", facts)
}
