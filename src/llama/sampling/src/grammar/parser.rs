//! From GBNF to a program, by Thompson's construction. Open groups are on a list, so nesting has no limit.

use foldhash::HashMap;
use llama_tokenizer::Vocab;
use llama_tokenizer::fallible::FallibleVec;

use super::lexer::Lexer;
use super::program::{Node, NodeId, Program, Rule, RuleId, Set};
use super::{GrammarError, excerpt};

type Result<T> = std::result::Result<T, GrammarError>;

/// A part of a rule. Its exit is a fork, to which whatever follows is added.
#[derive(Clone, Copy)]
struct Fragment {
    entry: NodeId,
    exit: NodeId,
}

/// Alternatives that are being read.
struct Group {
    whole: Fragment,
    /// Where the current alternative has got to, without its last item.
    end: NodeId,
    /// The last item, which a repetition may yet wrap.
    last: Option<Fragment>,
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    vocab: &'a Vocab,
    program: Program,
    rule_ids: HashMap<&'a str, RuleId>,
    /// Each rule's, which for the body of a repetition is empty.
    names: Vec<&'a str>,
}

/// The program, and the node at which it starts.
pub fn parse<'a>(source: &'a str, root: &'a str, vocab: &'a Vocab) -> Result<(Program, NodeId)> {
    let mut parser = Parser {
        lexer: Lexer::new(source),
        vocab,
        program: Program::default(),
        rule_ids: HashMap::default(),
        names: Vec::new(),
    };
    parser.lexer.skip_space(true);
    while parser.lexer.peek().is_some() {
        parser.rule()?;
        parser.lexer.skip_space(true);
    }
    let root = parser.rule_id(root)?;
    let start = parser.add(Node::Call(root))?;
    parser.add(Node::Accept)?;
    let Parser { mut program, names, .. } = parser;
    if let Some(undefined) = program.rules.iter().position(|rule| rule.entry.is_none()) {
        return Err(GrammarError::Undefined(excerpt(names[undefined].as_bytes())));
    }
    let cycle = program.analyze()?;
    if let Some(name) = cycle.into_iter().map(|rule| names[rule]).find(|name| !name.is_empty()) {
        return Err(GrammarError::LeftRecursion(excerpt(name.as_bytes())));
    }
    Ok((program, start))
}

impl<'a> Parser<'a> {
    fn add(&mut self, node: Node) -> Result<NodeId> {
        self.program.nodes.try_push(node)?;
        Ok(self.program.nodes.len() as NodeId - 1)
    }

    fn fork(&mut self) -> Result<NodeId> {
        self.add(Node::Fork(Vec::new()))
    }

    fn link(&mut self, fork: NodeId, target: NodeId) -> Result<()> {
        if let Node::Fork(targets) = &mut self.program.nodes[fork as usize] {
            targets.try_push(target)?;
        }
        Ok(())
    }

    fn new_rule(&mut self, name: &'a str) -> Result<RuleId> {
        self.names.try_push(name)?;
        self.program.rules.try_push(Rule::default())?;
        Ok(self.program.rules.len() as RuleId - 1)
    }

    fn rule_id(&mut self, name: &'a str) -> Result<RuleId> {
        if let Some(&id) = self.rule_ids.get(name) {
            return Ok(id);
        }
        let id = self.new_rule(name)?;
        self.rule_ids.try_reserve(1)?;
        self.rule_ids.insert(name, id);
        Ok(id)
    }

    fn define(&mut self, rule: RuleId, body: Fragment) -> Result<()> {
        let end = self.add(Node::Return(rule))?;
        self.link(body.exit, end)?;
        self.program.rules[rule as usize].entry = Some(body.entry);
        Ok(())
    }

    fn open_group(&mut self) -> Result<Group> {
        let whole = Fragment { entry: self.fork()?, exit: self.fork()? };
        Ok(Group { whole, end: whole.entry, last: None })
    }

    fn append(&mut self, group: &mut Group, item: Option<Fragment>) -> Result<()> {
        if let Some(previous) = std::mem::replace(&mut group.last, item) {
            self.link(group.end, previous.entry)?;
            group.end = previous.exit;
        }
        Ok(())
    }

    fn end_alternative(&mut self, group: &mut Group) -> Result<Fragment> {
        self.append(group, None)?;
        self.link(group.end, group.whole.exit)?;
        group.end = group.whole.entry;
        Ok(group.whole)
    }

    fn repeat(&mut self, item: Fragment, (min, max): (u32, Option<u32>)) -> Result<Fragment> {
        if !matches!((min, max), (0 | 1, None | Some(1))) {
            let rule = self.new_rule("")?;
            self.define(rule, item)?;
            return Ok(Fragment { entry: self.add(Node::Repeat { rule, min, max })?, exit: self.fork()? });
        }
        let whole = Fragment { entry: self.fork()?, exit: self.fork()? };
        self.link(whole.entry, item.entry)?;
        self.link(item.exit, whole.exit)?;
        if min == 0 {
            self.link(whole.entry, whole.exit)?;
        }
        if max.is_none() {
            self.link(item.exit, item.entry)?;
        }
        Ok(whole)
    }

    fn item(&mut self) -> Result<Fragment> {
        let entry = self.program.nodes.len() as NodeId;
        if self.lexer.eat("\"") {
            while let Some(c) = self.lexer.literal_char()? {
                self.add(Node::Character(Set::of_one(c, false)?))?;
            }
        } else if self.lexer.eat("[") {
            self.program.nodes.try_extend(self.lexer.class()?.map(Node::Character))?;
        } else if self.lexer.eat(".") {
            self.add(Node::Character(Set::new(Vec::new(), true)))?;
        } else if let Some('<' | '!') = self.lexer.peek() {
            let tokens = self.lexer.tokens(self.vocab)?;
            self.add(Node::Token(tokens))?;
        } else {
            let name = self.lexer.name().ok_or_else(|| self.lexer.expected("an item or the end of the rule"))?;
            let rule = self.rule_id(name)?;
            self.add(Node::Call(rule))?;
        }
        Ok(Fragment { entry, exit: self.fork()? })
    }

    fn rule(&mut self) -> Result<()> {
        let name = self.lexer.name().ok_or_else(|| self.lexer.expected("the name of a rule"))?;
        let rule = self.rule_id(name)?;
        self.lexer.skip_space(false);
        self.lexer.expect("::=")?;
        self.lexer.skip_space(true);
        let mut group = self.open_group()?;
        let mut outer = Vec::new();
        loop {
            let is_nested = !outer.is_empty();
            self.lexer.skip_space(is_nested);
            if self.lexer.eat("|") {
                self.end_alternative(&mut group)?;
                self.lexer.skip_space(true);
            } else if self.lexer.eat("(") {
                outer.try_push(std::mem::replace(&mut group, self.open_group()?))?;
            } else if let Some(parent) = outer.pop_if(|_| self.lexer.eat(")")) {
                let closed = self.end_alternative(&mut group)?;
                group = parent;
                self.append(&mut group, Some(closed))?;
            } else {
                match (self.lexer.peek(), group.last) {
                    (None, _) if is_nested => return Err(self.lexer.expected("')'")),
                    (None | Some('\r' | '\n'), _) => break,
                    (Some('*' | '+' | '?' | '{'), Some(last)) => {
                        let bounds = self.lexer.repetition(is_nested)?;
                        group.last = Some(self.repeat(last, bounds)?);
                    }
                    _ => {
                        let item = self.item()?;
                        self.append(&mut group, Some(item))?;
                    }
                }
            }
        }
        let body = self.end_alternative(&mut group)?;
        self.define(rule, body)
    }
}
