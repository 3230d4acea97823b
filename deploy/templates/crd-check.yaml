{{- /*
Helm never upgrades CRDs, and the API server refuses a NodeReport with a field that its CRD lacks. An upgrade on old
CRDs would so take every node out of service, one after another. This renders nothing, or stops it.
*/}}

{{- /* Takes (list WANTED_SCHEMA INSTALLED_SCHEMA PATH). */}}
{{- define "moorlb.requireFields" }}
{{- $wanted := index . 0 }}
{{- $installed := index . 1 }}
{{- $path := index . 2 }}
{{- range $name, $field := $wanted.properties }}
{{- if not (hasKey ($installed.properties | default dict) $name) }}
{{- fail (printf "the cluster's CRD has no field %s.%s: first run `helm show crds CHART | kubectl apply -f -`" $path $name) }}
{{- end }}
{{- include "moorlb.requireFields" (list $field (get $installed.properties $name) (printf "%s.%s" $path $name)) }}
{{- end }}
{{- range $nested := list "items" "additionalProperties" }}
{{- if kindIs "map" (get $wanted $nested) }}
{{- include "moorlb.requireFields" (list (get $wanted $nested) (get $installed $nested | default dict) $path) }}
{{- end }}
{{- end }}
{{- end }}

{{- range splitList "\n---\n" (.Files.Get "crds/moorlb.yaml") }}
{{- $crd := fromYaml . }}
{{- with lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $wanted := (first $crd.spec.versions).schema.openAPIV3Schema }}
{{- include "moorlb.requireFields" (list $wanted (first .spec.versions).schema.openAPIV3Schema $crd.spec.names.kind) }}
{{- end }}
{{- end }}
