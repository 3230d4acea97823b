//! Turning the JSON of one object into its type. The API server accepts more than the types do.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::jiff::Timestamp;
use kube::{Resource, ResourceExt};
use moorlb_plan::Key;
use moorlb_plan::text::quote;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

/// Stands for a time that is missing or out of range.
const NO_TIME: &str = "1970-01-01T00:00:00Z";
/// A cause may quote a value of any length.
const LONGEST_CAUSE: usize = 200;

pub(crate) type Decoded<K> = Result<K, Box<Unreadable>>;

#[derive(Debug, thiserror::Error)]
#[error("cannot read {name} ({cause})")]
pub(crate) struct Unreadable {
    pub(crate) name: Name,
    pub(crate) cause: String,
    /// As much of the object as could be made out.
    pub(crate) remains: Value,
}

/// The namespace is empty for an object that has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

/// What can be read of any object, whatever else it holds.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Head {
    namespace: String,
    name: String,
    pub(crate) resource_version: String,
}

impl Head {
    pub(crate) fn of(json: &str) -> Self {
        #[derive(Deserialize)]
        struct Object {
            metadata: Head,
        }
        serde_json::from_str::<Object>(json).map(|object| object.metadata).unwrap_or_default()
    }

    pub(crate) fn into_name(self) -> Name {
        Name { namespace: self.namespace, name: self.name }
    }
}

impl Name {
    pub(crate) fn of<K: Resource>(decoded: &Decoded<K>) -> Self {
        match decoded {
            Ok(object) => Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() },
            Err(unreadable) => unreadable.name.clone(),
        }
    }
}

impl From<Name> for Key {
    fn from(name: Name) -> Self {
        Self::new(&name.namespace, &name.name)
    }
}

/// The key of an object that has no namespace.
impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.name
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.namespace, if self.namespace.is_empty() { "" } else { "/" }, self.name)
    }
}

/// The server passes on an object's managed fields byte for byte, even if they are not UTF-8.
pub(crate) fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

/// Only an object that fails is copied, and tried again without the flaws that change no decision.
pub(crate) fn decode<K: DeserializeOwned>(json: &str) -> Decoded<K> {
    serde_json::from_str(json).or_else(|error| {
        let unreadable = |cause, remains| Box::new(Unreadable { name: Head::of(json).into_name(), cause, remains });
        let remains = mend(json).ok_or_else(|| unreadable(cause(json, &error), Value::Null))?;
        let mended = remains.to_string();
        serde_json::from_str(&mended).map_err(|error| unreadable(cause(&mended, &error), remains))
    })
}

fn mend(json: &str) -> Option<Value> {
    let mut object: Value = serde_json::from_str(json).ok().or_else(|| without_managed_fields(json))?;
    let conditions = object.pointer_mut("/status/conditions").and_then(Value::as_array_mut);
    for condition in conditions.into_iter().flatten().filter_map(Value::as_object_mut) {
        if condition.get("lastTransitionTime").is_none_or(Value::is_null) {
            condition.insert("lastTransitionTime".to_owned(), NO_TIME.into());
        }
    }
    mend_times(&mut object);
    Some(object)
}

/// Whoever may write an object can nest those deeper than the parser goes.
fn without_managed_fields(json: &str) -> Option<Value> {
    let fields = |json| serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok();
    let mut object = fields(json)?;
    let mut metadata = fields(object.remove("metadata")?.get())?;
    metadata.remove("managedFields");
    let metadata = to_raw_value(&metadata).ok()?;
    object.insert("metadata".to_owned(), &metadata);
    serde_json::from_str(&serde_json::to_string(&object).ok()?).ok()
}

/// Go's times reach further than ours, which end a day before 9999-12-31.
fn mend_times(value: &mut Value) {
    let is_made_of = |text: &str, marks: &str| text.chars().all(|c| c.is_ascii_digit() || marks.contains(c));
    // No name or label has a colon.
    let is_time =
        |(date, clock): (&str, &str)| is_made_of(date, "-") && clock.contains(':') && is_made_of(clock, ":.+-Z");
    match value {
        Value::String(text) if text.split_once('T').is_some_and(is_time) && text.parse::<Timestamp>().is_err() => {
            *text = NO_TIME.to_owned();
        }
        Value::Array(items) => items.iter_mut().for_each(mend_times),
        Value::Object(fields) => fields.values_mut().for_each(mend_times),
        _ => {}
    }
}

/// Names the last field before the error, since its column means nothing to the reader.
fn cause(json: &str, error: &serde_json::Error) -> String {
    let message = error.to_string();
    let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message);
    let message = &message[..message.floor_char_boundary(LONGEST_CAUSE)];
    let read = &json[..json.floor_char_boundary(error.column())];
    match read.rsplit_once("\":").and_then(|(before, _)| before.rsplit_once('"')) {
        Some((_, field)) => format!("near {}: {message}", quote(field)),
        None => message.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Service;
    use moorlb_api::AddressPool;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_time_that_is_missing_or_out_of_range_costs_nothing() {
        let times = [json!(null), json!("9999-12-31T23:59:59Z"), json!("10000-01-01T00:00:00Z")];
        let mut conditions = Vec::from(times.map(|time| json!({"type": "Theirs", "lastTransitionTime": time})));
        conditions.push(json!({"type": "Theirs"}));
        conditions.push(json!({"type": "Ours", "message": "kept", "lastTransitionTime": "2026-01-01T00:00:00Z"}));
        let json = json!({"metadata": {"name": "web"}, "status": {"conditions": conditions}}).to_string();
        let ours = decode::<Service>(&json).unwrap().status.unwrap().conditions.unwrap().remove(4);
        assert_eq!((ours.message.as_str(), ours.last_transition_time.0.as_second()), ("kept", 1_767_225_600));
    }

    #[test]
    fn managed_fields_that_are_nested_too_deep_cost_nothing() {
        let fields = format!("{}{{}}{}", r#"{"f:a":"#.repeat(200), "}".repeat(200));
        let json = format!(r#"{{"metadata":{{"name":"web","managedFields":[{{"fieldsV1":{fields}}}]}},"spec":{{}}}}"#);
        assert!(decode::<Service>(&json).unwrap().spec.is_some());
    }

    #[test]
    fn a_field_that_matters_is_not_guessed() {
        let json = r#"{"metadata":{"name":"lan"},"spec":{"namespaces":"shop"}}"#;
        let said = decode::<AddressPool>(json).unwrap_err().to_string();
        assert_eq!(said, r#"cannot read lan (near "namespaces": invalid type: string "shop", expected a sequence)"#);
    }
}
