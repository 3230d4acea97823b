apiVersion: v2
name: moorlb
description: A load balancer for Kubernetes without a cloud
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [load-balancer, bare-metal, k3s, bgp]
annotations:
  artifacthub.io/license: Apache-2.0
