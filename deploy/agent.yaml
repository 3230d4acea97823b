# `moorlb manifests` and the chart both start from this file.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: moorlb-agent
  namespace: moorlb-system
  labels: {app.kubernetes.io/name: moorlb, app.kubernetes.io/component: agent}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: moorlb, app.kubernetes.io/component: agent}
  # One node at a time: while an agent is away, a neighbour answers ARP and NDP for it.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: moorlb, app.kubernetes.io/component: agent}
    spec:
      serviceAccountName: moorlb-agent
      priorityClassName: system-node-critical
      hostNetwork: true
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      nodeSelector: {kubernetes.io/os: linux}
      # Pods on every node call Services, and kube-proxy leaves MoorLB's addresses alone.
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: localhost/moorlb:VERSION
          imagePullPolicy: IfNotPresent
          args: [agent, "--metrics-address=:7474"]
          env:
            - {name: MOORLB_NAMESPACE, value: moorlb-system}
            - {name: MOORLB_LOG_LEVEL, value: info}
            - {name: MOORLB_LOG_FORMAT, value: text}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          ports: [{name: metrics, containerPort: 7474}]
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 2
          # No limits: a throttled agent misses heartbeats. With a smaller request, BFD flaps on a busy node.
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # Kubernetes gives added capabilities to root alone.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # Under SELinux, an ordinary container cannot write to a directory of the host.
            seLinuxOptions: {type: spc_t, level: s0}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, SYS_NICE, SYS_ADMIN]
          volumeMounts:
            - {name: state, mountPath: /run/moorlb}
            - {name: xtables-lock, mountPath: /run/xtables.lock, readOnly: true}
      volumes:
        # It outlives the pod, so that the next agent can start while the API server is away.
        - {name: state, hostPath: {path: /run/moorlb, type: DirectoryOrCreate}}
        # Programs that change legacy iptables take turns by it.
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
