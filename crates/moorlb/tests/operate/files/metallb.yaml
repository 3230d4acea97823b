# MetalLB's configuration as a home lab keeps it, among other things.
apiVersion: v1
kind: Namespace
metadata:
  name: metallb
---
apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata:
  name: lan
  namespace: metallb
  labels:
    app.kubernetes.io/managed-by: Helm
spec:
  addresses:
    - 192.0.2.100 - 192.0.2.109
    - 2001:db8::100/124
---
apiVersion: metallb.io/v1beta1
kind: L2Advertisement
metadata:
  name: lan
  namespace: metallb
spec:
  ipAddressPools:
    - lan
---
apiVersion: metallb.io/v1beta1
kind: IPAddressPool
metadata:
  name: routed
  namespace: metallb
spec:
  addresses:
    - 203.0.113.0/28
  autoAssign: false
  avoidBuggyIPs: true
---
apiVersion: metallb.io/v1beta1
kind: BGPAdvertisement
metadata:
  name: routed
  namespace: metallb
spec:
  ipAddressPools:
    - routed
  communities:
    - office
---
apiVersion: metallb.io/v1beta1
kind: Community
metadata:
  name: names
  namespace: metallb
spec:
  communities:
    - name: office
      value: "64500:7"
---
apiVersion: metallb.io/v1beta2
kind: BGPPeer
metadata:
  name: router
  namespace: metallb
spec:
  myASN: 64500
  peerASN: 64501
  peerAddress: 192.0.2.1
  password: open-sesame
  bfdProfile: echoing
---
apiVersion: metallb.io/v1beta1
kind: BFDProfile
metadata:
  name: echoing
  namespace: metallb
spec:
  detectMultiplier: 50
  echoMode: true
