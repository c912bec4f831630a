//! The built-in chat templates. A model's own Jinja template is not run, but recognised by its markers.
//!
//! ```
//! use llama_chat::{Message, Template};
//!
//! let template = Template::find(b"chatml").unwrap();
//! let prompt = template.apply(&[Message { role: b"user", content: b"Hi" }], true);
//! assert_eq!(prompt, b"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
//! ```
#![forbid(unsafe_code)]

mod markers;
mod templates;

use std::ffi::CStr;

#[derive(Clone, Copy, Default)]
pub struct Message<'a> {
    pub role: &'a [u8],
    pub content: &'a [u8],
}

/// When a pattern of a template is written.
#[derive(Clone, Copy, PartialEq)]
enum When {
    Start,
    /// The first message is not the system's.
    NoSystem,
    /// For the first message, if it is the system's.
    FirstSystem,
    Role(&'static str),
    /// For a message whose role has no pattern. Without this pattern, such a message is left out.
    Other,
    /// Before each message but the first.
    Between,
    /// Before a message that follows one written by `Other`.
    NextRound,
    /// The last message is the user's.
    EndsWithUser,
    /// The generation prompt, which starts the assistant's turn.
    GenerationPrompt,
}

/// In a pattern, `{text}` and `{trimmed}` stand for the message, and `{role}`, `{Role}` and `{ROLE}` for its role.
/// `{hold}` and `{hold trimmed}` put the message aside, and `{held}` writes what was put aside as a paragraph.
pub struct Template {
    name: &'static CStr,
    patterns: &'static [(When, &'static str)],
}

/// The names of the templates, in order.
pub fn names() -> impl ExactSizeIterator<Item = &'static CStr> {
    templates::LISTED.iter().map(|template| template.name)
}

fn trim(text: &[u8]) -> &[u8] {
    let is_not_space = |byte: &u8| !matches!(byte, b' ' | b'\t'..=b'\r');
    text.iter()
        .position(is_not_space)
        .zip(text.iter().rposition(is_not_space))
        .map_or(&[], |(first, last)| &text[first..=last])
}

#[derive(Default)]
struct Writer {
    out: Vec<u8>,
    held: Vec<u8>,
}

impl Writer {
    /// Only the pattern is searched for fields, never the message.
    fn write(&mut self, mut pattern: &str, Message { role, content: text }: Message) {
        while let Some((before, rest)) = pattern.split_once('{')
            && let Some((field, after)) = rest.split_once('}')
        {
            self.out.extend(before.bytes());
            match field {
                "text" => self.out.extend(text),
                "trimmed" => self.out.extend(trim(text)),
                "role" => self.out.extend(role),
                "Role" => {
                    self.out.extend(role.iter().take(1).map(u8::to_ascii_uppercase).chain(role.iter().skip(1).copied()))
                }
                "ROLE" => self.out.extend(role.to_ascii_uppercase()),
                "hold" => self.held.extend(text),
                "hold trimmed" => self.held.extend(trim(text)),
                "held" if self.held.is_empty() => {}
                "held" => self.out.extend(self.held.drain(..).chain(*b"\n\n")),
                _ => unreachable!("a built-in template has the unknown field {field}"),
            }
            pattern = after;
        }
        self.out.extend(pattern.bytes());
    }
}

impl Template {
    /// By its name, or by the source of a Jinja template.
    pub fn find(name_or_source: &[u8]) -> Option<&'static Self> {
        let named =
            |name: &[u8]| templates::LISTED.iter().chain(templates::UNLISTED).find(|it| it.name.to_bytes() == name);
        named(name_or_source).or_else(|| named(markers::recognize(name_or_source)?.as_bytes()))
    }

    fn pattern(&self, wanted: impl Fn(When) -> bool) -> Option<&'static str> {
        self.patterns.iter().find(|&&(when, _)| wanted(when)).map(|&(_, pattern)| pattern)
    }

    /// With `add_assistant`, the text ends where the assistant's answer begins.
    pub fn apply(&self, messages: &[Message], add_assistant: bool) -> Vec<u8> {
        let mut writer = Writer::default();
        let for_case = |case, applies: bool| self.pattern(|when| applies && when == case);
        let write_if = |writer: &mut Writer, case, applies| {
            writer.write(for_case(case, applies).unwrap_or(""), Message::default())
        };
        let has_system = messages.first().is_some_and(|first| first.role == b"system");
        write_if(&mut writer, When::Start, true);
        write_if(&mut writer, When::NoSystem, !has_system);
        let mut follows_other = false;
        for (index, &message) in messages.iter().enumerate() {
            write_if(&mut writer, When::Between, index > 0);
            write_if(&mut writer, When::NextRound, follows_other);
            let own = for_case(When::FirstSystem, has_system && index == 0)
                .or_else(|| self.pattern(|when| matches!(when, When::Role(role) if role.as_bytes() == message.role)));
            follows_other = own.is_none();
            writer.write(own.or(for_case(When::Other, true)).unwrap_or(""), message);
        }
        write_if(&mut writer, When::EndsWithUser, messages.last().is_some_and(|last| last.role == b"user"));
        write_if(&mut writer, When::GenerationPrompt, add_assistant);
        writer.out
    }
}
