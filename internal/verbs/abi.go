package verbs

import "structs"

// These mirror <infiniband/verbs.h>. A test compiles the real header and compares
// the offset and size of every field that has a `c` tag.

type ibvContext struct {
	_        structs.HostLayout
	_        [12]uintptr
	pollCQ   uintptr `c:"ops.poll_cq"`
	_        [13]uintptr
	postSend uintptr `c:"ops.post_send"`
}

type ibvMR struct {
	_    structs.HostLayout
	_    [4]uintptr
	_    uint32
	lkey uint32 `c:"lkey"`
	rkey uint32 `c:"rkey"`
}

type ibvQP struct {
	_   structs.HostLayout
	_   [6]uintptr
	_   uint32
	num uint32 `c:"qp_num"`
}

type ibvQPInitAttr struct {
	_          structs.HostLayout
	_          uintptr
	sendCQ     uintptr `c:"send_cq"`
	recvCQ     uintptr `c:"recv_cq"`
	_          uintptr
	maxSendWR  uint32 `c:"cap.max_send_wr"`
	maxRecvWR  uint32 `c:"cap.max_recv_wr"`
	maxSendSGE uint32 `c:"cap.max_send_sge"`
	maxRecvSGE uint32 `c:"cap.max_recv_sge"`
	_          uint32
	qpType     uint32 `c:"qp_type"`
	signalAll  int32  `c:"sq_sig_all"`
}

type ibvQPAttr struct {
	_               structs.HostLayout
	_               [0]uint64
	state           uint32 `c:"qp_state"`
	_               uint32
	pathMTU         uint32 `c:"path_mtu"`
	_               [2]uint32
	rqPSN           uint32 `c:"rq_psn"`
	sqPSN           uint32 `c:"sq_psn"`
	destQPNum       uint32 `c:"dest_qp_num"`
	access          uint32 `c:"qp_access_flags"`
	_               [5]uint32
	dgid            [16]byte `c:"ah_attr.grh.dgid"`
	_               uint32
	sgidIndex       uint8 `c:"ah_attr.grh.sgid_index"`
	hopLimit        uint8 `c:"ah_attr.grh.hop_limit"`
	_               [2]byte
	dlid            uint16 `c:"ah_attr.dlid"`
	_               [3]byte
	isGlobal        uint8 `c:"ah_attr.is_global"`
	ahPort          uint8 `c:"ah_attr.port_num"`
	_               [39]byte
	maxRdAtomic     uint8 `c:"max_rd_atomic"`
	maxDestRdAtomic uint8 `c:"max_dest_rd_atomic"`
	minRNRTimer     uint8 `c:"min_rnr_timer"`
	port            uint8 `c:"port_num"`
	timeout         uint8 `c:"timeout"`
	retryCount      uint8 `c:"retry_cnt"`
	rnrRetry        uint8 `c:"rnr_retry"`
	_               [11]byte
}

type ibvPortAttr struct {
	_         structs.HostLayout
	_         [2]uint32
	activeMTU uint32 `c:"active_mtu"`
	_         [22]byte
	lid       uint16 `c:"lid"`
	_         [10]byte
	linkLayer uint8 `c:"link_layer"`
	flags     uint8 `c:"flags"`
	_         uint32
}

type ibvSGE struct {
	_      structs.HostLayout
	addr   uint64 `c:"addr"`
	length uint32 `c:"length"`
	lkey   uint32 `c:"lkey"`
}

type ibvSendWR struct {
	_          structs.HostLayout
	_          [2]uint64
	sgList     *ibvSGE `c:"sg_list"`
	numSGE     int32   `c:"num_sge"`
	opcode     uint32  `c:"opcode"`
	_          [2]uint32
	remoteAddr uint64 `c:"wr.rdma.remote_addr"`
	rkey       uint32 `c:"wr.rdma.rkey"`
	_          [76]byte
}

type ibvWC struct {
	_      structs.HostLayout
	_      uint64
	status uint32 `c:"status"`
	_      [36]byte
}

const (
	accessLocalWrite  = 1 << 0
	accessRemoteWrite = 1 << 1
	accessRemoteRead  = 1 << 2

	qpTypeRC = 2

	linkInfiniBand = 1
	portNeedsGRH   = 1 << 0

	stateReset = 0
	stateInit  = 1
	stateRTR   = 2
	stateRTS   = 3

	attrState           = 1 << 0
	attrAccessFlags     = 1 << 3
	attrPKeyIndex       = 1 << 4
	attrPort            = 1 << 5
	attrAV              = 1 << 7
	attrPathMTU         = 1 << 8
	attrTimeout         = 1 << 9
	attrRetryCount      = 1 << 10
	attrRNRRetry        = 1 << 11
	attrRQPSN           = 1 << 12
	attrMaxRdAtomic     = 1 << 13
	attrMinRNRTimer     = 1 << 15
	attrSQPSN           = 1 << 16
	attrMaxDestRdAtomic = 1 << 17
	attrDestQPNum       = 1 << 20

	opRDMAWrite = 0
	opRDMARead  = 4

	// An enum ibv_mtu is the base-2 logarithm of the size, less this.
	mtuShift = 7
)
