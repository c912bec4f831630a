use llama_chat::{Message, Template, names};

fn prompt(template: &str, turns: &[(&str, &str)]) -> String {
    let messages =
        Vec::from_iter(turns.iter().map(|(role, text)| Message { role: role.as_bytes(), content: text.as_bytes() }));
    String::from_utf8(Template::find(template.as_bytes()).unwrap().apply(&messages, true)).unwrap()
}

const TALK: &[(&str, &str)] = &[("system", " S "), ("user", "U"), ("assistant", " A "), ("user", "V")];

#[test]
fn formats() {
    let expected = [
        ("llama2-sys-bos", "[INST] <<SYS>>\n S \n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]"),
        ("mistral-v3", "[INST]  S \n\nU[/INST] A</s>[INST] V[/INST]"),
        ("monarch", "system\n S </s>\n<s>user\nU</s>\n<s>assistant\n A </s>\n<s>user\nV</s>\n<s>assistant\n"),
        ("orion", "Human:  S \n\nU\n\nAssistant: </s> A </s>Human: V\n\nAssistant: </s>"),
        ("rwkv-world", "System: S\n\nUser: U\n\nAssistant: A\n\nUser: V\n\nAssistant:"),
    ];
    for (name, text) in expected {
        assert_eq!(prompt(name, TALK), text);
    }
    assert_eq!(prompt("gemma", &TALK[..2]), "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n");
    assert_eq!(
        prompt("pangu-embedded", &TALK[1..2]),
        "[unused9]系统：[unused10][unused9]用户：U[unused10][unused9]助手："
    );
    assert_eq!(prompt("vicuna", &[("narrator", "N")]), "ASSISTANT:");
}

#[test]
fn every_template_keeps_the_users_text_as_it_is() {
    assert!(names().is_sorted() && names().len() == 54);
    for name in names().map(|name| name.to_str().unwrap()) {
        let turns = [TALK, &[("tool", ""), ("", ""), ("user", "{text} {role} %s")]].concat();
        assert_eq!(prompt(name, &turns).matches("{text} {role} %s").count(), 1, "{name}");
    }
}

#[test]
fn jinja_is_recognised_by_its_markers() {
    let sources = [
        ("{{ '<|im_start|>' + message.role }}", "chatml"),
        ("{{ '<|im_start|>' + message.role + '<|im_sep|>' }}", "phi4"),
        ("{{ '<<SYS>>' }}{{ bos_token + '[INST] ' + content }}", "llama2-sys-bos"),
        ("{{ '<|start_header_id|>' + role + '<|end_header_id|>' }}", "llama3"),
    ];
    for (source, name) in sources {
        assert_eq!(prompt(source, TALK), prompt(name, TALK));
    }
    assert_eq!(prompt("'<|endofuserprompt|>'", &TALK[1..2]), "<|userprompt|>U<|endofuserprompt|><|response|>");
    assert!(Template::find(b"{{ messages }}").is_none());
}
