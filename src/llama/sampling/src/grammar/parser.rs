//! From GBNF to a program, by Thompson's construction. Open groups are on a list, so nesting has no limit.

use foldhash::HashMap;
use llama_tokenizer::Vocab;

use super::GrammarError;
use super::lexer::Lexer;
use super::program::{Node, NodeId, Program, Rule, RuleId, Set};

/// A part of a rule. Its exit is a fork, to which whatever follows is added.
#[derive(Clone, Copy)]
struct Piece {
    entry: NodeId,
    exit: NodeId,
}

/// Alternatives that are being read.
struct Group {
    whole: Piece,
    /// Where the current alternative has got to, without its last item.
    end: NodeId,
    /// The last item, which a repetition may yet wrap.
    last: Option<Piece>,
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    vocab: &'a Vocab,
    program: Program,
    rule_ids: HashMap<&'a str, RuleId>,
}

/// The program, and the node at which it starts.
pub fn parse<'a>(source: &'a str, root: &'a str, vocab: &'a Vocab) -> Result<(Program, NodeId), GrammarError> {
    let mut parser =
        Parser { lexer: Lexer::new(source), vocab, program: Program::default(), rule_ids: HashMap::default() };
    parser.lexer.skip_space(true);
    while parser.lexer.peek().is_some() {
        parser.rule()?;
        parser.lexer.skip_space(true);
    }
    let root = parser.rule_id(root);
    let start = parser.add(Node::Call(root));
    parser.add(Node::Accept);
    let mut program = parser.program;
    if let Some(undefined) = program.rules.iter().find(|rule| rule.entry.is_none()) {
        return Err(GrammarError::Undefined(undefined.name.clone()));
    }
    program.analyze().map_err(GrammarError::LeftRecursion)?;
    Ok((program, start))
}

impl<'a> Parser<'a> {
    fn add(&mut self, node: Node) -> NodeId {
        self.program.nodes.push(node);
        self.program.nodes.len() as NodeId - 1
    }

    fn fork(&mut self) -> NodeId {
        self.add(Node::Fork(Vec::new()))
    }

    fn link(&mut self, fork: NodeId, target: NodeId) {
        if let Node::Fork(targets) = &mut self.program.nodes[fork as usize] {
            targets.push(target);
        }
    }

    fn sequence(&mut self, nodes: impl IntoIterator<Item = Node>) -> Piece {
        let entry = self.program.nodes.len() as NodeId;
        self.program.nodes.extend(nodes);
        Piece { entry, exit: self.fork() }
    }

    fn new_rule(&mut self, name: &str) -> RuleId {
        self.program.rules.push(Rule { name: name.into(), ..Rule::default() });
        self.program.rules.len() as RuleId - 1
    }

    fn rule_id(&mut self, name: &'a str) -> RuleId {
        let id = self.rule_ids.get(name).copied().unwrap_or_else(|| self.new_rule(name));
        *self.rule_ids.entry(name).or_insert(id)
    }

    fn define(&mut self, rule: RuleId, body: Piece) {
        let end = self.add(Node::Return(rule));
        self.link(body.exit, end);
        self.program.rules[rule as usize].entry = Some(body.entry);
    }

    fn open_group(&mut self) -> Group {
        let whole = Piece { entry: self.fork(), exit: self.fork() };
        Group { whole, end: whole.entry, last: None }
    }

    fn append(&mut self, group: &mut Group, item: Option<Piece>) {
        if let Some(previous) = std::mem::replace(&mut group.last, item) {
            self.link(group.end, previous.entry);
            group.end = previous.exit;
        }
    }

    fn end_alternative(&mut self, group: &mut Group) -> Piece {
        self.append(group, None);
        self.link(group.end, group.whole.exit);
        group.end = group.whole.entry;
        group.whole
    }

    fn repeat(&mut self, item: Piece, (min, max): (u32, Option<u32>)) -> Piece {
        if !matches!((min, max), (0 | 1, None | Some(1))) {
            let rule = self.new_rule("");
            self.define(rule, item);
            return self.sequence([Node::Repeat { rule, min, max }]);
        }
        let whole = Piece { entry: self.fork(), exit: self.fork() };
        self.link(whole.entry, item.entry);
        self.link(item.exit, whole.exit);
        if min == 0 {
            self.link(whole.entry, whole.exit);
        }
        if max.is_none() {
            self.link(item.exit, item.entry);
        }
        whole
    }

    fn item(&mut self) -> Result<Piece, GrammarError> {
        let nodes = if self.lexer.eat("\"") {
            self.lexer.literal()?.into_iter().map(|c| Node::Character(Set::new(vec![c..=c], false))).collect()
        } else if self.lexer.eat("[") {
            Vec::from_iter(self.lexer.class()?.map(Node::Character))
        } else if self.lexer.eat(".") {
            vec![Node::Character(Set::new(Vec::new(), true))]
        } else if let Some('<' | '!') = self.lexer.peek() {
            vec![Node::Token(self.lexer.tokens(self.vocab)?)]
        } else {
            let name = self.lexer.name().ok_or_else(|| self.lexer.expected("an item or the end of the rule"))?;
            vec![Node::Call(self.rule_id(name))]
        };
        Ok(self.sequence(nodes))
    }

    fn rule(&mut self) -> Result<(), GrammarError> {
        let name = self.lexer.name().ok_or_else(|| self.lexer.expected("the name of a rule"))?;
        let rule = self.rule_id(name);
        self.lexer.skip_space(false);
        self.lexer.expect("::=")?;
        self.lexer.skip_space(true);
        let (mut group, mut outer) = (self.open_group(), Vec::new());
        loop {
            let is_nested = !outer.is_empty();
            self.lexer.skip_space(is_nested);
            if self.lexer.eat("|") {
                self.end_alternative(&mut group);
                self.lexer.skip_space(true);
            } else if self.lexer.eat("(") {
                outer.push(std::mem::replace(&mut group, self.open_group()));
            } else if let Some(parent) = outer.pop_if(|_| self.lexer.eat(")")) {
                let closed = self.end_alternative(&mut group);
                group = parent;
                self.append(&mut group, Some(closed));
            } else {
                match (self.lexer.peek(), group.last) {
                    (None, _) if is_nested => return Err(self.lexer.expected("')'")),
                    (None | Some('\r' | '\n'), _) => break,
                    (Some('*' | '+' | '?' | '{'), Some(last)) => {
                        let bounds = self.lexer.repetition(is_nested)?;
                        group.last = Some(self.repeat(last, bounds));
                    }
                    _ => {
                        let item = self.item()?;
                        self.append(&mut group, Some(item));
                    }
                }
            }
        }
        let body = self.end_alternative(&mut group);
        self.define(rule, body);
        Ok(())
    }
}
