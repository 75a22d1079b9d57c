package rdma

import (
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"testing/fstest"

	"fabricbios.io/fabricbios/internal/check"
)

func TestNetlinkConstantsMatchTheHeader(t *testing.T) {
	check.Header(t, "rdma/rdma_netlink.h", map[string]uintptr{
		"RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_RES_QP_GET)": nldevGetQP,
		"RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_RES_PD_GET)": nldevGetPD,

		"RDMA_NLDEV_ATTR_DEV_INDEX": attrDeviceIndex, "RDMA_NLDEV_ATTR_PORT_INDEX": attrPortIndex,
		"RDMA_NLDEV_ATTR_RES_LQPN": attrQPNumber, "RDMA_NLDEV_ATTR_RES_PID": attrThread, "RDMA_NLDEV_ATTR_RES_KERN_NAME": attrKernelName, "RDMA_NLDEV_ATTR_RES_PDN": attrPDNumber,
	})
}

func TestPortsPreferTheNodesAddressAndThenARoutableOne(t *testing.T) {
	sysfs := fstest.MapFS{"class/infiniband_verbs/abi_version": {}}
	add := func(uverbs, device, state string, gids ...[2]string) {
		port := "class/infiniband/" + device + "/ports/1/"
		sysfs["class/infiniband_verbs/"+uverbs+"/ibdev"] = &fstest.MapFile{Data: []byte(device + "\n")}
		sysfs[port+"state"] = &fstest.MapFile{Data: []byte(state)}
		for i, gid := range gids {
			index := string(rune('0' + 2*i)) // Tables have gaps.
			sysfs[port+"gid_attrs/types/"+index], sysfs[port+"gids/"+index] = &fstest.MapFile{Data: []byte(gid[0])}, &fstest.MapFile{Data: []byte(gid[1])}
		}
	}
	add("uverbs0", "down", "1: DOWN", [2]string{"RoCE v2", "::ffff:c000:0203"})
	add("uverbs1", "other", "4: ACTIVE", [2]string{"RoCE v2", "fe80::1"}, [2]string{"RoCE v2", "::ffff:c000:0202"})
	add("uverbs2", "ours", "4: ACTIVE", [2]string{"IB/RoCE v1", "::ffff:c000:0201"}, [2]string{"RoCE v2", "0000:0000:0000:0000:0000:ffff:c000:0201"})
	dir := t.TempDir()
	check.OK(t, os.CopyFS(dir, sysfs))

	ports, err := Ports{Sysfs: dir, Prefer: netip.MustParseAddr("192.0.2.1")}.List()
	check.OK(t, err)
	var got [][]any
	for _, p := range ports {
		got = append(got, []any{p.Device, p.Node, p.GIDIndex})
	}
	check.Equal(t, got, [][]any{{"ours", "/dev/infiniband/uverbs2", uint8(2)}, {"other", "/dev/infiniband/uverbs1", uint8(2)}})

	_, err = Ports{Sysfs: filepath.Join(dir, "none")}.List()
	check.Says(t, err, "no RDMA device")
}

func TestTowardPicksTheGIDOnThePeersSubnet(t *testing.T) {
	const dir = "class/infiniband/nic/ports/"
	sysfs := map[string]string{"class/infiniband_verbs/uverbs0/ibdev": "nic", dir + "1/state": "1: DOWN", dir + "2/state": "4: ACTIVE"}
	for i, gid := range []string{"fe80::1", "::ffff:192.0.2.1", "::ffff:198.51.100.1", "2001:db8::1"} {
		index := strconv.Itoa(i)
		sysfs[dir+"2/gids/"+index], sysfs[dir+"2/gid_attrs/types/"+index] = gid, "RoCE v2"
	}
	ports := Ports{Sysfs: check.Tree(t, sysfs), Prefer: netip.MustParseAddr("192.0.2.1")}
	all, err := ports.All()
	check.OK(t, err)
	check.Equal(t, []int{len(all), int(all[0].Port)}, []int{1, 2})
	for peer, want := range map[string]uint8{"fe80::9": 0, "::ffff:192.0.2.9": 1, "::ffff:198.51.100.9": 2, "2001:db8::9": 3} {
		check.Equal(t, ports.Toward(all[0], netip.MustParseAddr(peer)).GIDIndex, want)
	}
}
