{{- range $kind, $specs := dict "AddressPool" .Values.pools "BGPPeer" .Values.peers }}
{{- range $name, $spec := $specs }}
---
apiVersion: moorlb.io/v1beta1
kind: {{ $kind }}
metadata:
  name: {{ quote $name }}
  annotations: {helm.sh/resource-policy: keep}
spec: {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- end }}
