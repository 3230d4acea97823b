//! A blocking administrator's client that speaks in JSON values.

use std::collections::HashMap;
use std::future::Future;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{Host, Must, lock, within};

const JSON: &str = "application/json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";

/// The API as an administrator. Objects are named by kind (`"Service"`) and by `"name"` or `"namespace/name"`;
/// the namespace defaults to `default`.
#[derive(Clone)]
pub struct Api(Arc<Inner>);

struct Inner {
    client: kube::Client,
    /// Its thread lives in the control plane's namespace, so no cut cable parts it from the server.
    runtime: Runtime,
    /// Keyed by API version (empty for "any") and kind.
    resources: Mutex<HashMap<(String, String), Resource>>,
    /// Paths of the objects made through this client, oldest first.
    created: Mutex<Vec<String>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ApiError {
    /// The HTTP status, or 0 when the server was not reached.
    pub code: u16,
    pub message: String,
}

#[derive(Clone)]
struct Resource {
    root: String,
    plural: String,
    namespaced: bool,
}

impl Api {
    pub(crate) fn connect(host: &Host, kubeconfig: &Path) -> Self {
        let runtime = host.enter(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build());
        let runtime = runtime.must("start a runtime");
        let kubeconfig = Kubeconfig::read_from(kubeconfig).must("read its kubeconfig");
        let client = run_on(&runtime, async move {
            let config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
            let mut config = config.must("load its kubeconfig");
            config.proxy_url = None;
            kube::Client::try_from(config).must("make an API client")
        });
        Self(Arc::new(Inner { client, runtime, resources: Mutex::default(), created: Mutex::default() }))
    }

    /// Applies every document of a YAML (or JSON) text, server-side.
    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        self.try_apply(yaml).must(format_args!("apply\n{yaml}\n"));
    }

    pub fn try_apply(&self, yaml: &str) -> Result<(), ApiError> {
        documents(yaml).iter().try_for_each(|object| self.try_apply_value(object).map(drop))
    }

    /// Applies one object, server-side, and returns it as stored.
    #[track_caller]
    pub fn apply_value(&self, object: &Value) -> Value {
        self.try_apply_value(object).must(format_args!("apply {object}"))
    }

    pub fn try_apply_value(&self, object: &Value) -> Result<Value, ApiError> {
        let path = format!("{}/{}", self.collection_of(object), text(&object["metadata"]["name"]));
        let query = "fieldManager=lab&force=true&fieldValidation=Strict";
        let (code, stored) = self.send("PATCH", &format!("{path}?{query}"), APPLY_PATCH, Some(object))?;
        if code == 201 {
            lock(&self.0.created).push(path);
        }
        Ok(stored)
    }

    /// Creates one object, which is cheaper for the server than applying it.
    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        let collection = self.collection_of(object);
        let stored = self.request("POST", &collection, Some(object)).must(format_args!("create {object}"));
        lock(&self.0.created).push(format!("{collection}/{}", text(&stored["metadata"]["name"])));
        stored
    }

    /// The object, or `Value::Null` if there is none, so that indexing into it is always safe.
    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Value {
        absent_is_null(self.request("GET", &self.path(kind, name), None)).must(format_args!("get {kind} {name}"))
    }

    /// Every object of a kind, in all namespaces.
    #[track_caller]
    pub fn list(&self, kind: &str) -> Vec<Value> {
        let Resource { root, plural, .. } = self.resource("", kind);
        let list = self.request("GET", &format!("{root}/{plural}"), None).must(format_args!("list {kind}"));
        items(&list["items"]).to_vec()
    }

    /// Sends a JSON merge patch: `null` removes a field and a list replaces the whole list.
    #[track_caller]
    pub fn patch(&self, kind: &str, name: &str, patch: Value) -> Value {
        self.request("PATCH", &self.path(kind, name), Some(&patch)).must(format_args!("patch {kind} {name}"))
    }

    #[track_caller]
    pub fn patch_status(&self, kind: &str, name: &str, status: Value) -> Value {
        let path = format!("{}/status?fieldManager=lab", self.path(kind, name));
        self.request("PATCH", &path, Some(&json!({"status": status}))).must(format_args!("patch {path}"))
    }

    /// Deletes at once, if the object exists.
    #[track_caller]
    pub fn delete(&self, kind: &str, name: &str) {
        self.delete_path(&self.path(kind, name));
    }

    /// The Events about the object of that kind and name (without its namespace).
    pub fn events(&self, kind: &str, name: &str) -> Vec<Value> {
        let about = |event: &Value| event["involvedObject"]["kind"] == kind && event["involvedObject"]["name"] == name;
        self.list("Event").into_iter().filter(about).collect()
    }

    /// Any request; `PATCH` is a merge patch. A reply that is not JSON comes back as a string.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        self.send(method, path, if method == "PATCH" { MERGE_PATCH } else { JSON }, body).map(|(_, reply)| reply)
    }

    /// The URL path of an object.
    pub fn path(&self, kind: &str, name: &str) -> String {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        format!("{}/{name}", self.resource("", kind).collection(namespace))
    }

    pub(crate) fn created_count(&self) -> usize {
        lock(&self.0.created).len()
    }

    pub(crate) fn forget_created_since(&self, count: usize) -> Vec<String> {
        lock(&self.0.created).split_off(count)
    }

    /// Deletes what was created since [`Api::created_count`] was `count`, except what is slow to go or to return.
    pub(crate) fn delete_created_since(&self, count: usize) {
        for path in self.forget_created_since(count).iter().rev() {
            if !matches!(path.rsplit('/').nth(1), Some("namespaces" | "customresourcedefinitions" | "nodes")) {
                self.delete_path(path);
            }
        }
    }

    #[track_caller]
    fn delete_path(&self, path: &str) {
        let reply = self.request("DELETE", &format!("{path}?gracePeriodSeconds=0"), None);
        absent_is_null(reply).must(format_args!("delete {path}"));
    }

    fn collection_of(&self, object: &Value) -> String {
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
        self.resource(text(&object["apiVersion"]), text(&object["kind"])).collection(namespace)
    }

    fn resource(&self, version: &str, kind: &str) -> Resource {
        let key = (version.to_owned(), kind.to_owned());
        if let Some(known) = lock(&self.0.resources).get(&key) {
            return known.clone();
        }
        // A CRD takes a moment to be served.
        let found = within(Duration::from_secs(20), &format!("the API serves {version} {kind}"), || match version {
            "" => self.discover("v1", kind).or_else(|| self.discover_in_any_group(kind)),
            version => self.discover(version, kind),
        });
        lock(&self.0.resources).insert(key, found.clone());
        found
    }

    fn discover_in_any_group(&self, kind: &str) -> Option<Resource> {
        let list = self.request("GET", "/apis", None).ok()?;
        let mut groups = items(&list["groups"]).to_vec();
        groups.sort_by_key(|group| group["name"] != "moorlb.io");
        groups.iter().find_map(|group| self.discover(text(&group["preferredVersion"]["groupVersion"]), kind))
    }

    fn discover(&self, version: &str, kind: &str) -> Option<Resource> {
        let root = if version == "v1" { "/api/v1".to_owned() } else { format!("/apis/{version}") };
        let list = self.request("GET", &root, None).ok()?;
        let is_it = |entry: &&Value| entry["kind"] == kind && !text(&entry["name"]).contains('/');
        let entry = items(&list["resources"]).iter().find(is_it)?;
        Some(Resource { root, plural: text(&entry["name"]).to_owned(), namespaced: entry["namespaced"] == true })
    }

    fn send(&self, method: &str, path: &str, media: &str, body: Option<&Value>) -> Result<(u16, Value), ApiError> {
        let body = kube::client::Body::from(body.map(Value::to_string).unwrap_or_default().into_bytes());
        let request = http::Request::builder().method(method).uri(path).header("content-type", media).body(body);
        let (request, client) = (request.must(format_args!("build a request for {path}")), self.0.client.clone());
        let exchange = async move {
            let response = client.send(request).await?;
            Ok::<_, kube::Error>((response.status().as_u16(), response.into_body().collect_bytes().await?))
        };
        let unreached = |message: String| ApiError { code: 0, message };
        let reply = run_on(&self.0.runtime, async { tokio::time::timeout(Duration::from_secs(60), exchange).await });
        let (code, bytes) = reply.map_err(|e| unreached(e.to_string()))?.map_err(|e| unreached(e.to_string()))?;
        let reply: Value = serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
        if code >= 300 {
            let message = reply["message"].as_str().map_or_else(|| reply.to_string(), str::to_owned);
            return Err(ApiError { code, message });
        }
        Ok((code, reply))
    }
}

impl Resource {
    fn collection(&self, namespace: &str) -> String {
        let Self { root, plural, namespaced } = self;
        if *namespaced { format!("{root}/namespaces/{namespace}/{plural}") } else { format!("{root}/{plural}") }
    }
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (HTTP {})", self.message, self.code)
    }
}

impl std::error::Error for ApiError {}

pub(crate) fn documents(yaml: &str) -> Vec<Value> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).must("read YAML");
    documents.into_iter().filter(|document| !document.is_null()).collect()
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Applies a JSON merge patch (RFC 7386).
pub(crate) fn merge(target: &mut Value, patch: Value) {
    let Value::Object(fields) = patch else { return *target = patch };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match (value, target.as_object_mut()) {
            (Value::Null, Some(object)) => drop(object.remove(&key)),
            (value, _) => merge(&mut target[key], value),
        }
    }
}

fn absent_is_null(reply: Result<Value, ApiError>) -> Result<Value, ApiError> {
    reply.or_else(|error| if error.code == 404 { Ok(Value::Null) } else { Err(error) })
}

/// Unlike `block_on`, this polls on the runtime's own thread, where sockets open in its namespace.
pub(crate) fn run_on<T: Send + 'static>(runtime: &Runtime, work: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    runtime.spawn(async move { sender.send(work.await).is_ok() });
    receiver.recv().must("finish a task")
}
