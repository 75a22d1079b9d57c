package controller_test

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"fabricbios.io/fabricbios/internal/check"
	"fabricbios.io/fabricbios/pkg/controller"
)

func TestTheCAIsReplacedInThreeStepsAndInNoOtherOrder(t *testing.T) {
	api := fake.NewClientset()
	authorities := func() []string {
		ca, err := controller.EnsureCA(t.Context(), api, "fabricbios")
		check.OK(t, err)
		published, err := api.CoreV1().ConfigMaps("fabricbios").Get(t.Context(), "fabricbios-ca", metav1.GetOptions{})
		check.OK(t, err)
		check.Equal(t, published.Data["ca.crt"], string(ca.TrustPEM()))
		return ca.Trust().Authorities()
	}
	take := func(step, tooEarly controller.CAStep) []string {
		check.Says(t, controller.ReplaceCA(t.Context(), api, "fabricbios", tooEarly), "the next is "+string(step))
		check.OK(t, controller.ReplaceCA(t.Context(), api, "fabricbios", step))
		return authorities()
	}
	old := authorities()[0]
	both := take(controller.AddCA, controller.SwitchCA)
	check.Equal(t, []bool{both[0] == old, both[1] == old}, []bool{true, false})
	check.Equal(t, take(controller.SwitchCA, controller.DropCA), []string{both[1], old})
	check.Equal(t, take(controller.DropCA, controller.AddCA), both[1:])
}
