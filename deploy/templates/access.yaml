{{ include "moorlb.file" (list . "rbac.yaml") }}
{{- if and .Values.admissionPolicy (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
---
{{ include "moorlb.file" (list . "admission.yaml") }}
{{- end }}
